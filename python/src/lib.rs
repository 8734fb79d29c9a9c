//! `streampool._native`: the Python API, the command and the C interface, in one library.
//!
//! Every call that can reach a driver or a pool's lock is made without the GIL, since a host
//! callback on a queue may be waiting for it.

mod buffer;
mod cupy;
mod debug;
mod device;
mod disk;
mod dlpack;
mod errors;
mod event;
mod frames;
mod gil;
mod holders;
mod lines;
mod memory;
mod plugin;
mod pool;
mod queue;
mod redirect;
mod sleep;
mod storage;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
mod native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        buffer::{Buffer, Import},
        cupy::CuPyHook,
        debug::{start_recording, stop_recording},
        device::{Device, default_device, devices},
        event::Event,
        holders::{Holders, holders, metrics, show_in_top},
        lines::{skip_lines_in, start_finding_lines, stop_finding_lines},
        memory::Memory,
        plugin::{
            Announcement, Block, empty_cache, expect_legacy_ipc, expect_plain_copies,
            expect_unannounced_captures, figures, free_blocks, limit_growth, prefer_sharing,
        },
        pool::Pool,
        queue::Queue,
        sleep::{backup_of, is_known_tag, pop_tag, push_tag, set_headroom, sleep, wake},
    };

    #[pymodule_export]
    use crate::redirect::{pools_configured, redirect};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        streampool::internal::describe_origins_with(crate::debug::origin);
        crate::errors::load_classes(module.py())
    }

    /// Runs the `streampool` command, and returns its exit status. `home` is the package's folder.
    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<OsString>, home: PathBuf) -> u8 {
        py.detach(|| streampool_cli::run_from(Some(&home), arguments))
    }
}
