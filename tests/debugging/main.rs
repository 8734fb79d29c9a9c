//! The debugging modes, and what depends on the process, on the simulator and the host.

mod checking;
mod environment;
mod forks;
mod holders;
mod leaks;
mod limits;
mod passthrough;
mod recording;

use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};

use streampool::internal::PoolInternals;
use streampool::sim::{Pace, Sim, SimBuilder};
use streampool::{Device, DevicePtr, Error, Misuse, Platform, Pool, Queue, host};

/// A pool with some settings, and the failures that had no caller.
struct Rig {
    pool: Pool,
    device: Device,
    reports: Arc<Mutex<Vec<Error>>>,
    sim: Option<Sim>,
}

impl Rig {
    fn on(platform: Platform, sim: Option<Sim>, settings: &str) -> Self {
        let (device, reports) = (platform.device(0).unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let kept = reports.clone();
        platform.on_error(move |error| kept.lock().unwrap().push(error.clone()));
        let pool = Pool::builder(&device).settings(settings).unwrap().build().unwrap();
        Self { pool, device, reports, sim }
    }

    /// A simulator that runs nothing until it must.
    fn stalled(sim: SimBuilder, settings: &str) -> Self {
        let sim = sim.pace(Pace::Manual).build();
        Self::on(sim.platform(), Some(sim), settings)
    }

    fn host(settings: &str) -> Self {
        Self::on(host::Options::new().devices(2).platform().unwrap(), None, settings)
    }

    fn both(settings: &str) -> [Self; 2] {
        [Self::stalled(Sim::builder().devices(2), settings), Self::host(settings)]
    }

    fn sim(&self) -> &Sim {
        self.sim.as_ref().unwrap()
    }

    fn queues<const N: usize>(&self) -> [Queue; N] {
        [(); N].map(|()| self.device.create_queue().unwrap())
    }

    /// The block, size and offset of each overrun since the last call. Nothing else may have failed.
    fn overruns(&self) -> Vec<(DevicePtr, usize, usize)> {
        let describe = |error| match error {
            Error::Misuse(Misuse::Overrun { ptr, size, offset, .. }) => (ptr, size, offset),
            other => panic!("{other}"),
        };
        std::mem::take(&mut *self.reports.lock().unwrap()).into_iter().map(describe).collect()
    }

    /// Checks that all was in order, and that nothing is left.
    fn finish(self) {
        self.device.synchronize().unwrap();
        assert_eq!(self.overruns(), []);
        self.pool.validate().unwrap();
        let Self { pool, device, sim, .. } = self;
        drop((pool, device));
        sim.inspect(|sim| sim.finish().unwrap());
    }
}

/// What a case left behind in a process of its own.
struct Ended {
    folder: PathBuf,
    output: Output,
}

impl Ended {
    /// The standard error of a process that must have succeeded.
    #[track_caller]
    fn said(&self) -> String {
        let text = String::from_utf8_lossy(&self.output.stderr).into_owned();
        assert!(self.output.status.success(), "{}: {text}", self.output.status);
        text
    }

    fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.join(name)).unwrap()
    }
}

/// Runs `body` in a new process, in an empty folder, with `settings` in its environment. That
/// process gets `None`.
fn apart(settings: &str, body: impl FnOnce()) -> Option<Ended> {
    const CHILD: &str = "DEBUGGING_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(test.replace("::", "-"));
    _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &test, "--nocapture"]).current_dir(&folder);
    let output = command.env(CHILD, "1").env("STREAMPOOL", settings).output().unwrap();
    Some(Ended { folder, output })
}
