//! Builds C and C++ programs against the real shared library.

#![allow(dead_code, reason = "each test program uses a part")]

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A path in the checkout.
pub fn root(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// A path in a rig that `.ci/rigs/NAME` has installed.
pub fn rig(name: &str, path: &str) -> PathBuf {
    let found = root(".rigs").join(name).join(path);
    assert!(found.exists(), "{} is missing: run .ci/rigs/{name}", found.display());
    found
}

/// Runs a command that must succeed, and returns its standard output and error.
#[track_caller]
pub fn run(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, err] = [output.stdout, output.stderr].map(|b| String::from_utf8_lossy(&b).into());
    assert!(output.status.success(), "{command:?}: {}\n{out}{err}", output.status);
    (out, err)
}

/// The folder of `libstreampool.so` and `.a`. Cargo builds no such library for a test by itself.
pub fn library_folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--package", "streampool-library", "--target-dir"]).arg(target);
        run(cargo.current_dir(root("")));
        target.join("debug")
    })
}

/// One source file, as C99 or as C++17 by its name, with warnings as errors.
pub struct Program {
    compiler: Command,
    name: String,
}

impl Program {
    /// `source` is relative to the checkout.
    pub fn new(source: &str) -> Self {
        let language = if source.ends_with(".c") { "c" } else { "c++" };
        Self::in_language(source, language)
    }

    pub fn in_language(source: &str, language: &str) -> Self {
        let (compiler, standard) = if language == "c" { ("cc", "c99") } else { ("c++", "c++17") };
        let mut compiler = Command::new(compiler);
        compiler.args(["-g", "-pthread", "-Wall", "-Wextra", "-Werror", "-pedantic"]);
        compiler.arg(format!("-std={standard}")).arg("-I").arg(root("capi/include"));
        compiler.args(["-x", language]).arg(root(source)).args(["-x", "none"]);
        Self { compiler, name: source.replace(['/', '.'], "-") }
    }

    pub fn flag(mut self, flag: impl AsRef<OsStr>) -> Self {
        self.compiler.arg(flag);
        self
    }

    /// Adds a folder of somebody else's headers.
    pub fn headers(self, folder: PathBuf) -> Self {
        self.flag("-isystem").flag(folder)
    }

    /// Links `libNAME.so` from `folder`, where it is also found at run time.
    pub fn library(self, folder: &Path, name: &str) -> Self {
        let folder = folder.display();
        self.flag(format!("-L{folder}"))
            .flag(format!("-Wl,-rpath,{folder}"))
            .flag(format!("-l{name}"))
    }

    /// Checks that it compiles.
    pub fn check(self) {
        run(&mut self.flag("-fsyntax-only").compiler);
    }

    /// Builds it with no library but those that were asked for.
    pub fn build_alone(self) -> PathBuf {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{count}", self.name));
        run(&mut self.flag("-ldl").flag("-o").flag(&path).compiler);
        path
    }

    /// Builds it against the shared library.
    pub fn build(self) -> Command {
        let mut command = Command::new(self.library(library_folder(), "streampool").build_alone());
        // Cargo's own library path could hold another build.
        command.env_remove("STREAMPOOL").env_remove("LD_LIBRARY_PATH");
        command
    }
}
