"""The ``streampool`` command."""

import signal
import sys
from importlib import import_module
from pathlib import Path

from . import _native
from ._run import USAGE, run

# Each one's module and purpose. They are imported late, so that `exec` starts sooner.
_COMMANDS = {
    "check-gpus": ("._check_gpus", "check PyTorch on several GPUs"),
    "build-torch-layer": ("._torch._build", "compile PyTorch's layer ahead of time"),
}


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        return run(arguments[1:])
    if arguments and arguments[0] in _COMMANDS:
        return int(import_module(_COMMANDS[arguments[0]][0], __package__).main(arguments[1:]))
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
        for module, purpose in _COMMANDS.values():
            print(f"To {purpose}:\n  {import_module(module, __package__).USAGE}", file=stream)
    return status


if __name__ == "__main__":
    sys.exit(main())
