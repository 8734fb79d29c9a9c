"""``streampool run``: Python, with the pool installed in it and in every Python that it starts."""

import os
import re
import sys
from pathlib import Path

USAGE = "streampool run [PYTHON OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS]"


def run(arguments: list[str]) -> int:
    """Becomes that interpreter. Returns an exit status only if it does not."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"Run Python with streampool installed, in its workers too\n\nUsage: {USAGE}")
        return 0
    if not arguments:
        return _refuse(f"nothing to run\n\nUsage: {USAGE}")
    arguments = [*_own_options(), *arguments]
    if deaf := sorted(set(_switches(arguments)) & set("EIS")):
        return _refuse(f"-{deaf[0]} would keep streampool out; call streampool.install() instead")

    site = str(Path(__file__).with_name("_site"))
    theirs = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join([site, theirs]) if theirs else site
    os.execv(sys.executable, [sys.executable, *arguments])


def _refuse(reason: str) -> int:
    print(f"error: {reason}", file=sys.stderr)
    return 2


def _own_options() -> list[str]:
    """What came between ``python`` and ``-m streampool``."""
    head = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if head[-1:] == ["streampool"] and len(head) > 1:
        head[-2:] = [head[-2] + head[-1]]
    last = re.fullmatch(r"-(\w*)mstreampool", head[-1])
    if last is None:
        return []
    return [*head[:-1], f"-{last[1]}"] if last[1] else head[:-1]


def _switches(arguments: list[str]) -> str:
    """The one-letter options that Python would take for itself."""
    found, rest = "", iter(arguments)
    for argument in rest:
        option = re.fullmatch(r"-(?=[^-])([^cmWX]*)([cmWX]?)(.*)", argument, re.DOTALL)
        if option is None:
            break
        switches, takes_value, value = option.groups()
        found += switches
        if takes_value in ("c", "m"):
            break
        if takes_value and not value:
            next(rest, None)
    return found
