#!/usr/bin/env python3
"""Plants the bugs of `planted.toml`, and fails unless random programs catch each as it says."""

import re
from pathlib import Path

import sabotaged
import tomllib


def plant(number: int, bug: dict[str, str]) -> None:
    path = sabotaged.TREE / "pool/src" / bug["file"]
    # However the lines are broken.
    code, before = (
        r"\s*".join(map(re.escape, re.findall(r"\w+|\S", bug.get(key, ""))))
        for key in ("code", "before")
    )
    source, found = re.subn(
        rf"{code}(?=\s*{before})",
        lambda it: f"(match crate::bug(&[{number}]) {{ 0 => {it[0]}, _ => {bug['wrong']} }})",
        path.read_text(),
    )
    if found != 1:
        raise SystemExit(f"{bug['name']}: its code is in {bug['file']} {found} times, not once")
    path.write_text(source)


def main() -> None:
    bugs = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["bug"]
    sabotaged.refresh()
    for number, bug in enumerate(bugs):
        plant(number, bug)
    [machine] = sabotaged.build("machine")
    for test in sorted({bug["test"] for bug in bugs}):
        if said := sabotaged.run(machine, ["--exact", test], {}, 60):
            raise SystemExit(f"{test} fails with no bug:\n{said}")
    missed = 0
    for number, bug in enumerate(bugs):
        test = ["--exact", bug["test"]]
        said = sabotaged.run(machine, test, {"BUG": str(number)}, 60) or "nothing"
        report = re.search(rf"({bug['report']}).{{0,60}}", said)
        missed += not report
        verdict = f"caught: {report[0]}" if report else f"MISSED: {said[:400]}"
        print(f"{bug['name']}\n    {verdict}", flush=True)
    print(f"{len(bugs) - missed} of {len(bugs)} planted bugs were caught")
    raise SystemExit(missed > 0)


if __name__ == "__main__":
    main()
