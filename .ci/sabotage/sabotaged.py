"""A copy of the pool with many bugs in it, each behind a switch, so that one build serves all."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PLACE = ROOT / "target" / "sabotage"
TREE = PLACE / "tree"
OUT_OF_TIME = "out of time"

# `bug` gives the place in `ids`, from 1, of the bug that BUG names, or else 0. With REACHED set,
# it also appends to that file the ids that it is asked about.
SWITCH = """
#[inline(never)]
pub(crate) fn bug(ids: &[usize]) -> usize {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::{env, fs, io::Write, sync::LazyLock};
    static CHOSEN: LazyLock<Option<usize>> = LazyLock::new(|| env::var("BUG").ok()?.parse().ok());
    static SEEN: [AtomicBool; 1 << 14] = [const { AtomicBool::new(false) }; 1 << 14];
    if SEEN[ids[0]].load(Relaxed) {
        return 0;
    }
    if let Some(place) = ids.iter().position(|&id| Some(id) == *CHOSEN) {
        return place + 1;
    }
    SEEN[ids[0]].store(true, Relaxed);
    if let Ok(path) = env::var("REACHED")
        && let Ok(mut file) = fs::File::options().append(true).open(path)
    {
        _ = file.write_all(ids.iter().map(|id| format!("{id}\\n")).collect::<String>().as_bytes());
    }
    0
}
"""


def refresh() -> None:
    """Makes the copy the same as the checkout."""
    shutil.rmtree(TREE, ignore_errors=True)
    files = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT)
    for name in files.decode().split("\0"):
        if (ROOT / name).is_file():
            (TREE / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, TREE / name)
    lib = TREE / "pool/src/lib.rs"
    lints = "#![allow(warnings, unconditional_panic, arithmetic_overflow)]\n"
    lib.write_text(lints + lib.read_text() + SWITCH)


def cargo(*arguments: str, optimization: int = 0) -> list[dict]:
    """Runs cargo in the copy, and returns its messages."""
    command = ["cargo", *arguments, "--message-format=json"]
    # A setting of its own also keeps this build from replacing the checkout's.
    command += ["--config=profile.dev.package.streampool-pool.debug=false"]
    command += [f"--config=profile.dev.package.streampool-pool.opt-level={optimization}"]
    command += ["--target-dir", str(ROOT / "target")]
    done = subprocess.run(command, cwd=TREE, stdout=subprocess.PIPE, text=True, check=False)
    return [json.loads(line) for line in done.stdout.splitlines()]


def errors(messages: list[dict]) -> list[dict]:
    told = (it["message"] for it in messages if it["reason"] == "compiler-message")
    return [it for it in told if it["level"] == "error" and it["spans"]]


def build(*suites: str, optimization: int = 0) -> list[Path]:
    """Builds test programs, and puts them where no later build changes them."""
    owners = {"streampool" if (ROOT / "tests" / it).is_dir() else "streampool-sim" for it in suites}
    targets = [*(f"--package={it}" for it in owners), *(f"--test={it}" for it in suites)]
    messages = cargo("test", "--no-run", *targets, optimization=optimization)
    built = {it["target"]["name"]: it["executable"] for it in messages if it.get("executable")}
    if built.keys() != set(suites):
        raise SystemExit("".join(it["rendered"] for it in errors(messages)) + "the build failed")
    user = Path(sys.argv[0]).stem
    return [Path(shutil.copy(built[suite], PLACE / f"{user}-{suite}")) for suite in suites]


def run(program: Path, tests: list[str], settings: Mapping[str, str], seconds: int) -> str | None:
    """Runs the tests that those arguments select, with so many seconds of processor time.

    Returns what they said if one failed.
    """
    quick = {"PROPTEST_MAX_SHRINK_ITERS": "0", "RUST_BACKTRACE": "0", "TMPDIR": str(PLACE)}
    # Loading an OpenCL driver would take longer than most tests.
    quick["OCL_ICD_VENDORS"] = str(PLACE / "none")
    limits = ["prlimit", f"--cpu={seconds}", f"--data={8 << 30}", "--core=0"]
    # This ends a test that hangs, with its children.
    limits += ["timeout", "--signal=KILL", str(20 + 10 * seconds)]
    done = subprocess.run(
        [*limits, program, *tests, "--nocapture", "--test-threads=1"],
        env={**os.environ, **quick, **settings},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode == 0:
        if "running 0 tests" in done.stdout:
            raise SystemExit(f"{program.name} has no test {tests}")
        return None
    return OUT_OF_TIME if done.returncode == -signal.SIGKILL else done.stderr or "failed"
