"""A copy of the pool with many bugs in it, each behind a switch, so that one build serves all."""

import json
import os
import resource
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
pub(crate) fn bug(ids: &[usize]) -> usize {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::{env, fs, io::Write, sync::LazyLock};
    static CHOSEN: LazyLock<Option<usize>> = LazyLock::new(|| env::var("BUG").ok()?.parse().ok());
    static SEEN: [AtomicBool; 1 << 14] = [const { AtomicBool::new(false) }; 1 << 14];
    if let Some(chosen) = *CHOSEN {
        return ids.iter().position(|&id| id == chosen).map_or(0, |place| place + 1);
    }
    if !SEEN[ids[0]].swap(true, Relaxed) && let Ok(path) = env::var("REACHED") {
        let mut file = fs::File::options().create(true).append(true).open(path).unwrap();
        ids.iter().for_each(|id| file.write_all(format!("{id}\\n").as_bytes()).unwrap());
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


def cargo(*arguments: str) -> list[dict]:
    """Runs cargo in the copy, and returns its messages."""
    command = ["cargo", *arguments, "--message-format=json"]
    # A setting of its own also keeps this build from replacing the checkout's.
    command += ["--config=profile.dev.package.streampool-pool.debug=false"]
    command += ["--target-dir", str(ROOT / "target")]
    done = subprocess.run(command, cwd=TREE, stdout=subprocess.PIPE, text=True, check=False)
    return [json.loads(line) for line in done.stdout.splitlines()]


def errors(messages: list[dict]) -> list[dict]:
    told = (it["message"] for it in messages if it["reason"] == "compiler-message")
    return [it for it in told if it["level"] == "error" and it["spans"]]


def build(*suites: str) -> list[Path]:
    """Builds test programs of the simulator's, and puts them where no later build changes them."""
    messages = cargo("test", "--no-run", "-p", "streampool-sim", *(f"--test={it}" for it in suites))
    built = {it["target"]["name"]: it["executable"] for it in messages if it.get("executable")}
    if built.keys() != set(suites):
        raise SystemExit("".join(it["rendered"] for it in errors(messages)) + "the build failed")
    user = Path(sys.argv[0]).stem
    return [Path(shutil.copy(built[suite], PLACE / f"{user}-{suite}")) for suite in suites]


def run(program: Path, test: str, settings: Mapping[str, str], seconds: int) -> str | None:
    """Runs a test with so many seconds of processor time. Returns what it said if it failed."""

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    quick = {"PROPTEST_MAX_SHRINK_ITERS": "0", "RUST_BACKTRACE": "0", "TMPDIR": str(PLACE)}
    try:
        done = subprocess.run(
            [program, "--exact", test, "--nocapture"],
            env={**os.environ, **quick, **settings},
            capture_output=True,
            text=True,
            preexec_fn=limit,
            timeout=120 + 10 * seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return OUT_OF_TIME
    if done.returncode == 0:
        if " 1 passed" not in done.stdout:
            raise SystemExit(f"{program.name} has no test {test}")
        return None
    return OUT_OF_TIME if done.returncode == -signal.SIGKILL else done.stderr or "failed"
