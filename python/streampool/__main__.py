"""The ``streampool`` command."""

import signal
import sys
from pathlib import Path

from . import _check_gpus, _native
from ._run import USAGE, run
from ._torch import _build


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        return run(arguments[1:])
    if arguments[:1] == ["check-gpus"]:
        return _check_gpus.main(arguments[1:])
    if arguments[:1] == ["build-torch-layer"]:
        return _build.main(arguments[1:])
    if arguments[:1] == ["doctor"] or arguments[:2] == ["--json", "doctor"]:
        arguments.insert(arguments.index("doctor") + 1, f"--python={sys.executable}")
    # Python's own handler would not run until the command was over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if arguments[:1] == ["exec"]:
        # Python ignores this from its start, and the program would inherit that.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    status = _native.command(["streampool", *arguments], Path(__file__).parent)
    if arguments in ([], ["-h"], ["--help"], ["help"]):
        stream = sys.stderr if status else sys.stdout
        print(f"\nTo run Python with streampool installed:\n  {USAGE}", file=stream)
        print(f"To check PyTorch on several GPUs:\n  {_check_gpus.USAGE}", file=stream)
        print(f"To compile PyTorch's layer ahead of time:\n  {_build.USAGE}", file=stream)
    return status


if __name__ == "__main__":
    sys.exit(main())
