#!/usr/bin/env python3
"""Checks the examples in README.md and docs/, by the language of each block.

    examples.py        compiles Rust and C, parses shell and Python; needs the cuda and umf rigs
    examples.py slow   compiles C++ and runs shell; needs the rmm and nvcc rigs, and a release build

A fragment becomes the body of a function. A line `<!-- given PARAMETERS -->` above its block names
what it takes for granted. Python's examples are run by the wheel's tests, some on a GPU.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^(?:<!-- given (.*) -->\n)?( *)```(\w*)\n((?s:.*?))^\2```$", re.MULTILINE)
NOT_CODE = {"text", "csv", "json", "toml"}
HEADERS = {
    "c": ["streampool_cuda.h", "streampool_umf.h", "cudss.h", "umf/memory_pool.h"],
    "cpp": [
        "rmm/device_uvector.hpp",
        "rmm/exec_policy.hpp",
        "rmm/mr/per_device_resource.hpp",
        "thrust/sort.h",
    ],
}

# Commands that are only parsed, and why.
NOT_RUN = {
    r"REQUIRE=(cuda|hip) |--backend cuda|--test cudarc|tests/gpu|check-gpus": "needs a GPU",
    r"^STREAMPOOL_REQUIRE=level-zero cargo test|python/benchmarks": "needs a GPU",
    r"your-program|train\.py|run\.csv|snapshot\.pickle": "names a file of the reader's",
    r"^capi/install |^pip install ": "installs; CI does so in a scratch folder",
    r"^fuzz/run ": "CI runs every target",
    r"^\.ci/(run|full|python|wheels)\b": "is CI",
    r"^\.ci/gpu ": "is for a GPU",
}


def run(*command: str | Path, source: str = "") -> bool:
    return subprocess.run(command, input=source, text=True, cwd=ROOT).returncode == 0


@functools.cache
def crates() -> list[str]:
    """The flags that give rustc our crate and cudarc."""
    check = ["cargo", "check", "-q", "--features=cudarc", "-pstreampool", "--message-format=json"]
    flags = []
    for message in map(json.loads, subprocess.check_output(check, cwd=ROOT).splitlines()):
        name = message.get("target", {}).get("name")
        if message["reason"] == "compiler-artifact" and name in ("streampool", "cudarc"):
            path = Path(message["filenames"][0])
            flags += [f"--extern={name}={path}", f"-Ldependency={path.parent}"]
    return flags


def rust(code: str, given: str, scratch: Path) -> bool:
    source = (
        "#![allow(unused)] use streampool::{*, backend::*, sim::*}; use ::cudarc;\n"
        f"fn example({given}) -> Result<(), Box<dyn std::error::Error>> {{\n{code} Ok(()) }}"
    )
    flags = ["--edition=2024", "--crate-type=lib", "--emit=metadata", f"--out-dir={scratch}"]
    return run("rustc", *crates(), *flags, "-", source=source)


def c_source(language: str, code: str, given: str) -> str:
    """With nothing given, a block is a whole file."""
    if not given:
        return code
    includes = [f"#include <{header}>" for header in HEADERS[language]]
    includes += re.findall(r"^#include .*", code, re.MULTILINE)
    return "\n".join([*includes, f"void example({given}) {{", code, "}\n"])


def c(code: str, given: str, _: Path) -> bool:
    folders = ["-Icapi/include", "-isystem.rigs/cuda/include", "-isystem.rigs/umf/include"]
    flags = ["-std=c99", "-Wall", "-Werror", "-Wno-unused", "-fsyntax-only", "-xc"]
    return run("cc", *folders, *flags, "-", source=c_source("c", code, given))


def cpp(code: str, given: str, scratch: Path) -> bool:
    (scratch / "example.cu").write_text(c_source("cpp", code, given))
    folders = ["-Icapi/include", *(f"-I.rigs/rmm/librmm/include{end}" for end in ("/rapids", ""))]
    flags = ["-std=c++20", "-arch=sm_90", "-c", scratch / "example.cu", "-o", scratch / "example.o"]
    return run(".rigs/nvcc/nvidia/cu13/bin/nvcc", *folders, *flags)


def parse_shell(code: str, _given: str, _scratch: Path) -> bool:
    return run("bash", "-n", source=code)


def parse_python(code: str, _given: str, _scratch: Path) -> bool:
    return run(sys.executable, "-c", "compile(open(0).read(), 'example', 'exec')", source=code)


def run_shell(code: str, _given: str, scratch: Path) -> bool:
    scripts = "".join((ROOT / ".ci" / name).read_text() for name in ("run", "full"))
    passed = True
    for line in code.replace("\\\n", "").splitlines():
        command = re.sub(r"(^|\s+)#.*", "", line)
        reasons = [why for pattern, why in NOT_RUN.items() if re.search(pattern, command)]
        if reasons:
            print(f"  not run, as it {reasons[0]}: {command}")
        elif command and command not in scripts.splitlines():
            # What a command writes for the reader does not belong in the checkout.
            command = re.sub(r"(?<= )\w+\.(json|html)\b", rf"{scratch}/\g<0>", command)
            passed &= run("timeout", "30m", "bash", "-ec", command)
    return passed


def main() -> int:
    Check = Callable[[str, str, Path], bool]
    quick: dict[str, Check] = {"rust": rust, "c": c, "sh": parse_shell, "python": parse_python}
    slow: dict[str, Check] = {"cpp": cpp, "sh": run_shell}
    checks = slow if sys.argv[1:] == ["slow"] else quick
    os.environ["PATH"] = f"{ROOT}/target/release:{os.environ['PATH']}"
    failed = []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            given, _, language, code = block.groups("")
            line = text.count("\n", 0, block.start()) + 1
            place = f"{page.relative_to(ROOT)}:{line} ({language})"
            if language in checks:
                print(place, flush=True)
                with tempfile.TemporaryDirectory() as scratch:
                    if not checks[language](code, given, Path(scratch)):
                        failed.append(place)
            elif language not in {*quick, *slow, *NOT_CODE}:
                failed.append(f"{place}: no check knows this language")
    for place in failed:
        print(f"FAILED {place}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
