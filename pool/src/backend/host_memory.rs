//! The machine's own memory, for back ends that pin it or share it with a device.

use super::provider::MemoryInfo;
use crate::base::{DriverError, DriverErrorKind, DriverResult};

impl MemoryInfo {
    /// The host's memory. What is free includes the page cache, which gives way to an allocation.
    pub fn of_host() -> DriverResult<Self> {
        const FILE: &str = "/proc/meminfo";
        let failed = |why: String| DriverError::new(DriverErrorKind::Other, FILE, 0, why);
        let text = std::fs::read_to_string(FILE).map_err(|why| failed(why.to_string()))?;
        let bytes = |field: &str| {
            let value = text.split_whitespace().skip_while(|&word| word != field).nth(1);
            let kib = value.and_then(|kib| kib.parse::<usize>().ok());
            kib.map(|kib| kib * 1024).ok_or_else(|| failed(format!("it has no {field}")))
        };
        Ok(Self::new(bytes("MemAvailable:")?, bytes("MemTotal:")?))
    }
}
