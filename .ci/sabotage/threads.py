#!/usr/bin/env python3
"""Plants the bugs of `threads.toml`, and fails unless loom and the sanitizers catch each.

With arguments, only those of `loom`, `thread` and `address` are tried.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import sabotaged
import tomllib
from planted import plant

SANITIZERS = ("thread", "address")
STRESS = "stress --backend host --max-size 3MiB --limit 24MiB --seconds 60"


def complaint(checker: str, bug: int) -> str:
    """What a checker says about the copy with one bug switched on, if it fails."""
    if checker in SANITIZERS:
        command = [sabotaged.ROOT / ".ci/sanitized", checker, *STRESS.split()]
    else:
        command = [sabotaged.ROOT / ".ci/models", f"models::{checker}", "--", "--nocapture"]
    settings = {**os.environ, "BUG": str(bug), "RUST_BACKTRACE": "0"}
    done = subprocess.run(
        command, cwd=sabotaged.TREE, env=settings, capture_output=True, text=True, check=False
    )
    return done.stderr if done.returncode else "nothing"


def main() -> None:
    bugs = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["bug"]
    sabotaged.refresh()
    for number, bug in enumerate(bugs):
        plant(number, bug)
    tried = missed = 0
    for number, bug in enumerate(bugs):
        for checker, pattern in bug["checkers"].items():
            if sys.argv[1:] and (checker if checker in SANITIZERS else "loom") not in sys.argv:
                continue
            said = complaint(checker, number)
            report = re.search(rf"({pattern}).{{0,50}}", said)
            tried, missed = tried + 1, missed + (not report)
            verdict = report[0] if report else f"MISSED: {said[-600:]}"
            print(f"{bug['name']}\n    {checker}: {verdict}", flush=True)
    print(f"{tried - missed} of {tried} were caught")
    raise SystemExit(missed > 0)


if __name__ == "__main__":
    main()
