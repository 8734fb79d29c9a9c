#!/usr/bin/env python3
"""Fails if an interface of the last release is gone or has changed.

.ci/released.py [c] [python] [rust]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE = "e3bb759"
ROOT = Path(__file__).parents[1]
HEADER = "capi/include/streampool.h"


def run(*command: str | Path, source: str | None = None) -> str:
    pipe = subprocess.PIPE
    return subprocess.run(
        command, cwd=ROOT, input=source, stdout=pipe, text=True, check=True
    ).stdout


def numbers_in(header: str) -> list[str]:
    """Expressions for each constant, and for the place and size of each field."""
    constants = re.findall(r"^(?: +|#define )(STREAMPOOL_\w+)(?: =|,| +[\d(])", header, re.M)
    fields = [
        f"offsetof(struct {name}, {field}) * 1000 + sizeof(((struct {name} *)0)->{field})"
        for name, body in re.findall(r"struct (\w+) \{(.*?)\}", header, re.S)
        for declaration in body.split(";")[:-1]
        for field in re.findall(r"(\w+)(?:\)\(.*|\[\w+\])?$", declaration, re.S)[:1]
    ]
    return constants + fields


def check_c() -> None:
    released = run("git", "show", f"{RELEASE}:{HEADER}")
    code = re.sub(r"/\*.*?\*/", "", released, flags=re.S)
    numbers = numbers_in(code)
    functions = re.findall(r"^(?!typedef)\w[^;{#]*?\bstreampool_\w+\([^;]*;", code, re.M)
    prints = "".join(f'printf("%lld\\n", (long long)({it}));\n' for it in numbers)
    # A second declaration compiles only if it has the same type, and a use only after a first.
    uses = "".join(
        f"(void)sizeof &{re.findall(r'(streampool_[^( ]+)[(]', it)[0]};" for it in functions
    )
    program = f"int main(void) {{ {uses}\n{prints} }}\n" + "\n".join(functions)
    with tempfile.TemporaryDirectory() as folder:

        def values(header: str) -> list[str]:
            source = f"#include <stddef.h>\n#include <stdio.h>\n{header}\n{program}"
            run("cc", "-xc", "-", "-o", f"{folder}/values", source=source)
            return run(f"{folder}/values").split()

        pairs = zip(numbers, values(released), values((ROOT / HEADER).read_text()), strict=True)
        if changed := [number for number, then, now in pairs if then != now]:
            sys.exit("These differ from the release:\n" + "\n".join(changed))
    print(
        f"C: {len(functions)} functions, and {len(numbers)} constants and fields, are as released"
    )


def check_python() -> None:
    run("griffe", "check", "streampool", "--search", "python", "--against", RELEASE)


def check_rust() -> None:
    tool = ROOT / ".rigs/semver-checks"
    run(
        "cargo",
        "install",
        "-q",
        "--locked",
        "--debug",
        "--root",
        tool,
        "cargo-semver-checks@0.51.0",
    )
    run(
        *(tool / "bin/cargo-semver-checks", "semver-checks", "--default-features"),
        *("--baseline-rev", RELEASE, "--release-type", "minor"),
        *(f"--package=streampool{crate}" for crate in ("", "-pool", "-sim")),
    )


def main() -> None:
    checks = {"c": check_c, "python": check_python, "rust": check_rust}
    try:
        for name in sys.argv[1:] or checks:
            checks[name]()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.cmd[0]} failed against the release {RELEASE}")


if __name__ == "__main__":
    main()
