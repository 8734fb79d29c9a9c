//! The machine's own memory, for back ends that pin it or share it with a device.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use super::provider::MemoryInfo;
use crate::base::{DriverError, DriverErrorKind, DriverResult};

/// Where one version of cgroups keeps its figures for memory.
struct Cgroups {
    /// As `/proc/self/cgroup` names it. It is also the folder under `/sys/fs/cgroup`.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The fields of `memory.stat` that count the kernel's caches.
    cache: &'static [&'static str],
}

const VERSIONS: [Cgroups; 2] = [
    Cgroups {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: &["total_active_file", "total_inactive_file"],
    },
    Cgroups {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

impl MemoryInfo {
    /// The host's memory, within any limit of the process's container. What is free includes the
    /// page cache, which gives way to an allocation.
    pub fn of_host() -> DriverResult<Self> {
        of_host_at(Path::new("/"))
    }
}

fn of_host_at(root: &Path) -> DriverResult<MemoryInfo> {
    let failed = |why: String| DriverError::new(DriverErrorKind::Other, "/proc/meminfo", 0, why);
    let text = read_to_string(root.join("proc/meminfo")).map_err(|why| failed(why.to_string()))?;
    let bytes = |name: &str| {
        field(&text, name).map(|kib| kib * 1024).ok_or_else(|| failed(format!("it has no {name}")))
    };
    let mut host = MemoryInfo::new(bytes("MemAvailable:")?, bytes("MemTotal:")?);

    let ours = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for version in &VERSIONS {
        let (folders, total) = (version.folders(root, &ours), host.total);
        for group in folders.iter().filter_map(|it| version.memory_of(it, total)) {
            host = MemoryInfo::new(host.free.min(group.free), host.total.min(group.total));
        }
    }
    Ok(host)
}

/// The number that follows the word `name`.
fn field(text: &str, name: &str) -> Option<usize> {
    text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}

impl Cgroups {
    /// The folders of the process's group and of those above it. A container may see only the top.
    fn folders(&self, root: &Path, ours: &str) -> Vec<PathBuf> {
        let mount = root.join("sys/fs/cgroup").join(self.controller);
        let lines = ours.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let own = lines.filter(|&(controller, _)| controller == self.controller);
        own.flat_map(|(_, path)| Path::new(path).ancestors()).map(|it| mount.join(it)).collect()
    }

    /// A group's memory, if its limit is below the machine's `total`.
    fn memory_of(&self, folder: &Path, total: usize) -> Option<MemoryInfo> {
        let read = |file| read_to_string(folder.join(file)).ok();
        let number = |file| read(file)?.trim().parse::<usize>().ok();
        let limit = number(self.limit).filter(|&limit| limit < total)?;
        let (usage, stat) = (number(self.usage)?, read("memory.stat")?);
        let cache: usize = self.cache.iter().filter_map(|name| field(&stat, name)).sum();
        Some(MemoryInfo::new(limit.saturating_sub(usage.saturating_sub(cache)), limit))
    }
}

#[cfg(test)]
mod tests {
    fn with(files: &[(&str, &str)]) -> (usize, usize) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [("proc/meminfo", "MemTotal: 100 kB\nMemAvailable: 90 kB")].iter().chain(files)
        {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let host = super::of_host_at(root.path()).unwrap();
        (host.free, host.total)
    }

    #[test]
    fn the_limit_of_a_container_or_of_a_group_above_it_counts() {
        assert_eq!(with(&[]), (90 << 10, 100 << 10));
        let second_version = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "4000\n"),
            (
                "sys/fs/cgroup/pod/memory.stat",
                "file 900\ninactive_file 200\nactive_file 30\nslab_reclaimable 4\n",
            ),
        ];
        assert_eq!(with(&second_version), (1234, 5000));
        let first_version = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/1f\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n"),
        ];
        assert_eq!(with(&first_version), (1200, 5000));
    }
}
