//! The parser of handles, on any bytes and on those that pass its first checks.

#![no_main]

use libfuzzer_sys::fuzz_target;
use streampool_pool::ShareHandle;

fn parse(bytes: &[u8]) {
    match ShareHandle::from_bytes(bytes) {
        Ok(handle) => {
            assert_eq!(handle.as_bytes(), bytes);
            assert!(handle.size() > 0 && handle.backend().len() <= 16);
            drop(format!("{handle:?} {} {:?}", handle.kind(), handle.device_uuid()));
        }
        Err(error) => drop(error.to_string()),
    }
}

fuzz_target!(|bytes: &[u8]| {
    parse(bytes);
    // No fuzzer finds a checksum.
    let mut framed = [b"SPSH\x01\0\0\0", bytes].concat();
    framed.resize(ShareHandle::LEN - 4, 0);
    framed.extend(crc32fast::hash(&framed).to_le_bytes());
    parse(&framed);
});
