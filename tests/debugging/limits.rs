//! Pools in a process that `ulimit` restricts.

use rustix::process::{Resource, Rlimit, setrlimit};
use streampool::Backing;

use crate::{Rig, apart};

const MIB: usize = 1 << 20;

fn with_files_of_8_mib(body: impl FnOnce()) {
    let restricted = || {
        let most = Some(8 * MIB as u64);
        setrlimit(Resource::Fsize, Rlimit { current: most, maximum: most }).unwrap();
        body();
    };
    apart("", restricted).inspect(|ended| assert_eq!(ended.said(), ""));
}

#[test]
fn a_default_host_pool_outgrows_the_limit_on_files() {
    with_files_of_8_mib(|| {
        let rig = Rig::host("");
        assert_eq!(rig.pool.backing(), Backing::Slabs);
        rig.pool.alloc_sync(64 * MIB).unwrap().fill(1).unwrap();
        rig.finish();
    });
}

#[test]
fn host_memory_that_needs_a_file_names_the_limit_on_files() {
    with_files_of_8_mib(|| {
        for settings in ["backing=pages", "shareable=true", "shareable=true,backing=slabs"] {
            let rig = Rig::host(settings);
            let mut small = rig.pool.alloc_sync(1000).unwrap();
            let error = rig.pool.alloc_sync(64 * MIB).unwrap_err().to_string();
            assert!(error.contains("`ulimit -f` allows 8388608"), "{settings}: {error}");
            small.fill(1).unwrap();
            drop(small);
            rig.finish();
        }
    });
}

#[test]
fn a_limit_on_addresses_is_shared_with_the_program_and_named_when_it_is_reached() {
    let restricted = || {
        let rig = Rig::host("");
        let status = std::fs::read_to_string("/proc/self/statm").unwrap();
        let in_use: u64 = status.split(' ').next().unwrap().parse().unwrap();
        let most = Some(in_use * rustix::param::page_size() as u64 + (1 << 30));
        setrlimit(Resource::As, Rlimit { current: most, maximum: most }).unwrap();
        let blocks = [8 * MIB, 100 * MIB, 1000].map(|size| rig.pool.alloc_sync(size).unwrap());
        Vec::<u8>::new().try_reserve(512 * MIB).expect("the program keeps most of its addresses");
        let error = rig.pool.alloc_sync(1024 * MIB).unwrap_err().to_string();
        assert!(error.contains("`ulimit -v`") && !error.contains("other users"), "{error}");
        drop(blocks);
        rig.finish();
    };
    apart("", restricted).inspect(|ended| assert_eq!(ended.said(), ""));
}
