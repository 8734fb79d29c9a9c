//! `streampool exec`: becomes a program, with our library loaded before all of its own.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Failure;

const LIBRARY: &str = "libstreampool_preload.so";
/// The folder whose `sitecustomize` calls `streampool.install()`.
const SITE: &str = "_site";

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: the program's, 126 if it cannot be run, or 127 if it is not found."
)]
pub(super) struct Arguments {
    /// Leave the driver's allocator to libraries whose file names start with these, as to NCCL,
    /// NVSHMEM and UCX
    #[arg(long, value_name = "LIBRARY", value_delimiter = ',', value_parser = library_name)]
    exclude: Vec<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn library_name(text: &str) -> Result<String, &'static str> {
    let name = Path::new(text.trim()).file_name().and_then(OsStr::to_str);
    name.map(str::to_owned).ok_or("expected a library's name, such as cudnn or libcudnn.so.9")
}

/// Returns only if the program could not be started. `home` is the Python package, if we are in it.
pub(super) fn run(arguments: &Arguments, home: Option<&Path>) -> Result<(), Failure> {
    let library = find_library(home)?;
    let folder = library.parent().expect("it was found in one");
    let (program, rest) = arguments.command.split_first().expect("it is required");
    let mut command = Command::new(program);
    let mut prepend = |variable, ours: &OsStr, separator: &str| {
        let mut list = ours.to_owned();
        if let Some(theirs) = env::var_os(variable).filter(|theirs| !theirs.is_empty()) {
            list.extend([separator.as_ref(), &*theirs]);
        }
        command.env(variable, list);
    };

    // The loader splits both lists at colons, and the first at spaces too.
    let has = |byte| folder.as_os_str().as_encoded_bytes().contains(&byte);
    if has(b':') {
        let why = format!("cannot preload {}, whose path has a colon", library.display());
        return Err(Failure::Unavailable(why));
    } else if has(b' ') {
        prepend("LD_LIBRARY_PATH", folder.as_ref(), ":");
        prepend("LD_PRELOAD", LIBRARY.as_ref(), ":");
    } else {
        prepend("LD_PRELOAD", library.as_ref(), ":");
    }
    let in_checkout = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("python/streampool");
    if let Some(site) = [folder, &in_checkout].map(|it| it.join(SITE)).iter().find(|it| it.is_dir())
    {
        prepend("PYTHONPATH", site.as_ref(), ":");
    }
    if !arguments.exclude.is_empty() {
        prepend("STREAMPOOL_EXEC_EXCLUDE", arguments.exclude.join(",").as_ref(), ",");
    }

    // NCCL would register a graph's buffers, and free pages move from under a registration.
    if env::var_os("NCCL_GRAPH_REGISTER").is_none() {
        command.env("NCCL_GRAPH_REGISTER", "0");
    }

    let error = command.args(rest).exec();
    let why = format!("cannot run {}: {error}", program.display());
    Err(if error.kind() == ErrorKind::NotFound {
        Failure::NotFound(why)
    } else {
        Failure::NotRun(why)
    })
}

fn find_library(home: Option<&Path>) -> Result<PathBuf, Failure> {
    let folders = match home {
        Some(home) => vec![home.to_owned()],
        None => {
            let command = env::current_exe().map_err(|error| Failure::Run(error.to_string()))?;
            // Where cargo leaves it, where a user would copy it, and where `capi/install` puts it.
            ["deps", "", "../lib/streampool"].map(|it| command.with_file_name(it)).into()
        }
    };
    let found = folders.iter().find_map(|folder| folder.join(LIBRARY).canonicalize().ok());
    found.ok_or_else(|| {
        Failure::Unavailable(format!(
            "{LIBRARY} is in none of {folders:?}; install the command with capi/install or pip"
        ))
    })
}
