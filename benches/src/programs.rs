//! Compiles each contender's program against its own package.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::contenders::Program;
use crate::results::Cannot;

/// The sources are built in, so that the benchmark can be copied to another machine.
macro_rules! sources {
    ($($path:literal),* $(,)?) => { [$(($path, include_str!(concat!("../", $path)))),*] };
}

const SOURCES: [(&str, &str); 12] = sources![
    "../capi/include/streampool.h",
    "contenders/driver.cpp",
    "contenders/pytorch.cpp",
    "contenders/rmm.cpp",
    "contenders/streampool.cpp",
    "contenders/umf.cpp",
    "harness/cases.hpp",
    "harness/contender.hpp",
    "harness/device.hpp",
    "harness/pipeline.hpp",
    "harness/serve.hpp",
    "harness/timing.hpp",
];

/// Importing torch takes seconds, and only its files are needed.
const FIND_TORCH: &str = "import importlib.metadata as m
torch = m.distribution('torch')
print(torch.version, torch.locate_file('torch'), end='')";

/// Where the programs are built, and from what.
pub(crate) struct Workshop<'a> {
    pub folder: &'a Path,
    /// Where `.ci/rigs` has installed the packages.
    pub rigs: &'a Path,
    pub cuda: bool,
}

impl Program {
    pub(crate) fn file_name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Workshop<'_> {
    pub(crate) fn write_sources(&self) -> Result<()> {
        for (path, text) in SOURCES {
            fs::write(self.folder.join(Path::new(path).file_name().expect("a file")), text)?;
        }
        Ok(())
    }

    /// Returns the name and version of the program's package, if it has one.
    pub(crate) fn build(&self, program: Program) -> Result<Option<String>> {
        let name = program.file_name();
        let mut compiler = Compiler(Command::new("g++"));
        compiler.0.args(["-std=c++20", "-O2", "-DNDEBUG", "-pthread", "-I.", "-o", &name]);
        compiler.0.arg(format!("{name}.cpp")).current_dir(self.folder);
        let package = match program {
            Program::Streampool => {
                let library = env::current_exe()?.with_file_name("libstreampool.so");
                compiler.link(&existing(library, "`cargo build --release` makes it")?);
                None
            }
            Program::Driver => None,
            Program::PyTorch => {
                let found = output(Command::new("python3").args(["-c", FIND_TORCH]));
                let found = found.map_err(|_| Cannot("`python3` has no `torch`".into()))?;
                let (version, torch) = found.split_once(' ').context("no path to torch")?;
                let torch = Path::new(torch);
                compiler.include(&torch.join("include"));
                compiler.link(&existing(torch.join("lib/libc10_cuda.so"), "it lacks CUDA")?);
                compiler.link(&torch.join("lib/libc10.so"));
                Some(format!("PyTorch {version}"))
            }
            Program::Rmm => {
                let rmm = self.rig("rmm", "librmm")?;
                compiler.include(&rmm.join("include/rapids"));
                compiler.include(&rmm.join("include"));
                compiler.include(&self.rig("rmm", "rapids_logger/include")?);
                compiler.link(&rmm.join("lib64/librmm.so"));
                compiler.link(&rmm.join("lib64/librapids_logger.so"));
                compiler.link(&self.rig("cuda", "lib/libcudart.so.13")?);
                Some(format!("RMM {}", cmake_version(&rmm.join("lib64"), "rmm")?))
            }
            Program::Umf => {
                compiler.include(&self.rig("umf", "include")?);
                compiler.link(&self.rig("umf", "lib/libumf.so.1")?);
                Some(format!("UMF {}", cmake_version(&self.rig("umf", "lib")?, "umf")?))
            }
        };
        if self.cuda {
            compiler.0.arg("-DWITH_CUDA");
            compiler.include(&self.rig("cuda", "include")?);
        }
        // The packages' libraries find their own dependencies when they are loaded.
        output(compiler.0.args(["-ldl", "-Wl,--allow-shlib-undefined"]))?;
        Ok(package)
    }

    fn rig(&self, name: &str, path: &str) -> Result<PathBuf> {
        let hint = format!("`.ci/rigs/{name}` installs it");
        Ok(std::path::absolute(existing(self.rigs.join(name).join(path), &hint)?)?)
    }
}

struct Compiler(Command);

impl Compiler {
    fn include(&mut self, folder: &Path) {
        self.0.arg("-isystem").arg(folder);
    }

    fn link(&mut self, library: &Path) {
        self.0.arg(library).args(["-Xlinker", "-rpath", "-Xlinker"]).args(library.parent());
    }
}

fn existing(path: PathBuf, hint: &str) -> Result<PathBuf> {
    ensure!(path.exists(), Cannot(format!("there is no `{}`; {hint}", path.display())));
    Ok(path)
}

fn cmake_version(libraries: &Path, name: &str) -> Result<String> {
    let path = libraries.join(format!("cmake/{name}/{name}-config-version.cmake"));
    let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    let version =
        text.split("set(PACKAGE_VERSION \"").nth(1).and_then(|rest| rest.split('"').next());
    Ok(version.with_context(|| format!("{} has no version", path.display()))?.into())
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|e| Cannot(format!("cannot start `{program}`: {e}")))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {:.2000}", complaint.trim());
    Ok(String::from_utf8(output.stdout)?)
}
