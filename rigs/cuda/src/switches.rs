//! Which machine the rig poses as.

use std::str::FromStr;

/// The variable that takes the switches to each process.
pub const VARIABLE: &str = "STREAMPOOL_CUDA_RIG_SWITCHES";

/// Describes the switches.
pub const HELP: &str = "\
gpus=N           how many GPUs there are (3); CUDA_VISIBLE_DEVICES picks among them by number
peers=N          how many of them, from the first, can be peers (2)
memory=N         MiB on each GPU (4096)
host-memory=N    MiB that can be pinned (8192)
no-pages         there are no virtual memory calls
rdma-fails       cuMemSetAccess fails for pages marked RDMA-capable, as on WSL2
access-fails     cuMemSetAccess fails for all pages
integrated       the free figure leaves out the page cache, as on Jetson and DGX Spark
no-migration     managed memory does not migrate on demand, as on WSL2 and Jetson
no-register      host memory cannot be registered
register-fails   it is said to be possible, but fails
no-host-pointer  the device cannot use the host's address of registered memory";

#[derive(Default)]
pub struct Switches {
    pub gpus: usize,
    pub peers: usize,
    pub memory: usize,
    pub host_memory: usize,
    pub no_pages: bool,
    pub rdma_fails: bool,
    pub access_fails: bool,
    pub integrated: bool,
    pub no_migration: bool,
    pub no_register: bool,
    pub register_fails: bool,
    pub no_host_pointer: bool,
}

impl FromStr for Switches {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut all =
            Self { gpus: 3, peers: 2, memory: 4 << 30, host_memory: 8 << 30, ..Self::default() };
        for switch in list.split(',').filter(|switch| !switch.is_empty()) {
            let (name, number) = switch.split_once('=').unwrap_or((switch, ""));
            match (name, number.parse::<u32>().map(|number| number as usize)) {
                ("gpus", Ok(count @ 0..=64)) => all.gpus = count,
                ("peers", Ok(count)) => all.peers = count,
                ("memory", Ok(mib)) => all.memory = mib << 20,
                ("host-memory", Ok(mib)) => all.host_memory = mib << 20,
                _ => {
                    *match switch {
                        "no-pages" => &mut all.no_pages,
                        "rdma-fails" => &mut all.rdma_fails,
                        "access-fails" => &mut all.access_fails,
                        "integrated" => &mut all.integrated,
                        "no-migration" => &mut all.no_migration,
                        "no-register" => &mut all.no_register,
                        "register-fails" => &mut all.register_fails,
                        "no-host-pointer" => &mut all.no_host_pointer,
                        _ => return Err(format!("`{switch}` is not one of these:\n{HELP}")),
                    } = true;
                }
            }
        }
        Ok(all)
    }
}
