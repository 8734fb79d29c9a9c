//! The `streampool` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    streampool_cli::run(std::env::args_os()).into()
}
