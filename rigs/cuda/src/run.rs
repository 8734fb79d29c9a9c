//! Starting programs so that they find the rig in place of NVIDIA's driver.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use streampool_rig_kit::repeat_test;
use tempfile::TempDir;

use crate::findings;
use crate::switches::{self, Switches};

/// Names the folder of a run, which holds the library, the findings and exported memory.
const FOLDER: &str = "STREAMPOOL_CUDA_RIG_FOLDER";
const LIBRARY: &str = "libstreampool_cuda_rig.so";

pub(crate) fn folder() -> Option<PathBuf> {
    env::var_os(FOLDER).map(PathBuf::from)
}

/// Whether this process was started on the rig.
pub fn is_active() -> bool {
    folder().is_some()
}

/// One machine, for any number of programs and their children.
pub struct Run {
    folder: TempDir,
    switches: String,
}

impl Run {
    /// A machine with a comma-separated list of [switches](crate::SWITCHES).
    pub fn new(switches: &str) -> Result<Self, String> {
        switches.parse::<Switches>()?;
        let make = || -> std::io::Result<_> {
            // Cargo puts libraries and tests in `deps`, and programs above it.
            let program = env::current_exe()?;
            let places = [Path::new("deps").join(LIBRARY), LIBRARY.into()];
            let places = places.map(|place| program.with_file_name("").join(place));
            let library = places.iter().find(|place| place.exists());
            let library = library.ok_or(std::io::Error::other(format!("there is no {LIBRARY}")))?;
            let folder = TempDir::with_prefix("cuda-rig-")?;
            for name in ["libcuda.so.1", "libcuda.so"] {
                std::os::unix::fs::symlink(library, folder.path().join(name))?;
            }
            Ok(folder)
        };
        Ok(Self { folder: make().map_err(|error| error.to_string())?, switches: switches.into() })
    }

    /// The folder that is put first on the library path.
    pub fn libraries(&self) -> &Path {
        self.folder.path()
    }

    /// Makes `command` run on this machine.
    pub fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let mut path = self.libraries().as_os_str().to_owned();
        if let Some(rest) = env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            path.extend([":".as_ref(), &*rest]);
        }
        command.env("LD_LIBRARY_PATH", path).env(FOLDER, self.folder.path());
        command.env(switches::VARIABLE, &self.switches).env_remove("CUDA_VISIBLE_DEVICES")
    }

    /// Takes the findings that the programs have not taken themselves.
    pub fn verdict(&self) -> Result<(), String> {
        findings::take_from(self.folder.path())
    }

    /// Runs the calling test again on this machine, and panics if it fails or leaves a finding.
    pub fn repeat_test(&self, variables: &[(&str, &str)]) {
        let mut test = Command::new(env::current_exe().expect("the test program"));
        let ran = repeat_test(self.prepare(&mut test).envs(variables.iter().copied()));
        let complaints = [ran, self.verdict()].map(|outcome| outcome.err().unwrap_or_default());
        assert!(complaints.concat().is_empty(), "{}", complaints.concat());
    }
}

/// Runs the calling test's `body` on a machine with these switches. A process finds its driver only
/// once, so that takes a new one.
pub fn run_test(switches: &str, body: impl FnOnce()) {
    if is_active() { body() } else { Run::new(switches).unwrap().repeat_test(&[]) }
}
