"""``streampool check-gpus``: runs programs for several GPUs on both allocators, and compares.

Each program is a module of this package that knows nothing of streampool, and calls `report`.
"""

import argparse
import os
import subprocess
import sys
from dataclasses import dataclass

USAGE = "streampool check-gpus [--timeout SECONDS]"
_RESULT, _ALLOCATOR = "result: ", "allocator: "
_TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


def report(result: str) -> None:
    """Gives a line that must be the same on both allocators."""
    import torch

    allocator = torch.cuda.get_allocator_backend() if torch.cuda.is_available() else "none"
    # One write, since ranks share the pipe.
    os.write(1, f"\n{_ALLOCATOR}{allocator}\n{_RESULT}{result}\n".encode())


@dataclass
class Run:
    """What one program did on one allocator."""

    failure: str | None
    results: list[str]
    allocators: set[str]


def run(arguments: list[str], timeout: float) -> Run:
    """Runs Python with these arguments."""
    command = [sys.executable, *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as child:
        try:
            output, errors = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            _end(child)
            return Run(f"it did not finish in {timeout:g} seconds", [], set())
    lines = output.splitlines()

    def after(prefix: str) -> list[str]:
        return sorted(line.removeprefix(prefix) for line in lines if line.startswith(prefix))

    tail = "\n".join(errors.splitlines()[-40:])
    failure = f"it ended with status {child.returncode}\n{tail}" if child.returncode else None
    return Run(failure, after(_RESULT), set(after(_ALLOCATOR)))


def _end(child: "subprocess.Popen[str]") -> None:
    # torchrun ends its ranks only if it is asked, rather than killed.
    child.terminate()
    try:
        child.wait(60)
    except subprocess.TimeoutExpired:
        child.kill()


def judge(native: Run, ours: Run) -> tuple[str, str]:
    """The verdict, which is `passed`, `FAILED` or `not run`, and its reason."""
    if native.failure or not native.results:
        return "not run", f"on PyTorch's own allocator, {native.failure or 'it gave no result'}"
    if "streampool" in native.allocators:
        return "not run", "streampool was installed in both runs; run this without `streampool run`"
    if ours.failure:
        return "FAILED", ours.failure
    if ours.results != native.results:
        lines = [f"native only: {it}" for it in native.results if it not in ours.results]
        lines += [f"streampool only: {it}" for it in ours.results if it not in native.results]
        return "FAILED", "\n".join(["the results differ", *lines])
    if ours.allocators != {"streampool"}:
        return "FAILED", f"PyTorch's allocator was {', '.join(sorted(ours.allocators))}, not ours"
    return "passed", f"{len(ours.results)} results are the same"


def programs(gpus: int) -> dict[str, list[str]]:
    """Python's arguments for each check."""
    ranks = [*_TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={gpus}"]
    return {
        "Peer copies": ["-m", f"{__name__}.copies"],
        "Sharing": ["-m", f"{__name__}.sharing"],
        "DDP": [*ranks, "-m", f"{__name__}.training", "ddp"],
        "FSDP": [*ranks, "-m", f"{__name__}.training", "fsdp"],
    }


def main(arguments: list[str]) -> int:
    """Gives 0 if every check passed, 1 if one failed, and otherwise 2."""
    about = "Checks peer copies, sharing, DDP and FSDP against PyTorch's own allocator."
    parser = argparse.ArgumentParser(usage=USAGE, description=about, prog="streampool check-gpus")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each program")
    timeout = parser.parse_args(arguments).timeout

    counted = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    gpus = 0 if counted.returncode else int(counted.stdout.split()[-1])
    if gpus == 0:
        lack = counted.stderr.splitlines()[-1] if counted.returncode else "PyTorch sees no GPU"
        print(f"error: nothing was checked: {lack}", file=sys.stderr)
        return 2
    print(f"PyTorch sees {gpus} GPUs." if gpus > 1 else "With one GPU, no peers can be checked.")
    verdicts = set()
    for name, program in programs(gpus).items():
        ours = ["-m", "streampool", "run", *program]
        verdict, reason = judge(run(program, timeout), run(ours, timeout))
        print(f"{name}: {verdict}: {reason}".replace("\n", "\n    "), flush=True)
        verdicts.add(verdict)
    return 1 if "FAILED" in verdicts else 2 if "not run" in verdicts else 0
