#!/usr/bin/env python3
"""Tries the mutants that cargo-mutants lists, all in one build, against the quick tests.

Those that are caught are added to its own list, so `cargo mutants --iterate` builds only the rest.
"""

import json
import random
import resource
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import sabotaged
import switches

RESULTS = sabotaged.ROOT / "target" / "mutants.out"
SETTINGS = {"PROPTEST_CASES": "32"}
# A mutant is left to cargo-mutants once tests of so many processor seconds have passed with it.
EFFORT = 2
FIRST = ["pool/src/order/", "pool/src/pool/", "pool/src/heap/", ""]


@dataclass
class Test:
    program: Path
    name: str
    seconds: float
    reaches: set[int]
    tried: int = 1
    caught: int = 1


def weave_all(mutants: list[dict]) -> set[int]:
    """Switches in every mutant that compiles so, and returns their numbers."""
    by_file: dict[str, dict[int, dict]] = defaultdict(dict)
    for number, mutant in enumerate(mutants):
        by_file[mutant["file"]][number] = mutant
    sources = {name: (sabotaged.TREE / name).read_bytes() for name in by_file}
    sites = {name: switches.sites_of(sources[name], by_file[name]) for name in by_file}
    while True:
        blame = {}
        for name, source in sources.items():
            woven, blame[name] = switches.weave(source, sites[name])
            (sabotaged.TREE / name).write_bytes(woven)
        errors = sabotaged.errors(sabotaged.cargo("check", "-p", "streampool-pool"))
        broken = {number for error in errors for number in culprits(error, blame)}
        every = [site for file in sites.values() for site in file]
        if not errors:
            return {number for site in every for number in site.mutants}
        for site in every:
            site.mutants = {it: code for it, code in site.mutants.items() if it not in broken}


def culprits(error: dict, blame: dict[str, list[tuple[range, list[int]]]]) -> list[int]:
    """The mutants of the smallest part that holds an error, or else of the nearest."""
    spans = [span for span in error["spans"] if blame.get(span["file_name"])]
    if not spans:
        raise SystemExit(error["rendered"])

    def fit(at: int, part: range) -> tuple[int, int]:
        return max(part.start - at, at - part.stop + 1, 0), len(part)

    return min(
        (fit(span["byte_start"], part), numbers)
        for span in spans
        for part, numbers in blame[span["file_name"]]
    )[1]


def survey(programs: list[Path]) -> list[Test]:
    """Finds the tests that take under a second with no mutant, and what each reaches."""
    tests, log = [], sabotaged.PLACE / "reached"
    for program in programs:
        listed = subprocess.check_output([program, "--list", "--skip", "long_"], text=True)
        for name in (it.removesuffix(": test") for it in listed.splitlines() if ": test" in it):
            log.write_text("")
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            said = sabotaged.run(program, name, {**SETTINGS, "REACHED": str(log)}, 1)
            if said == sabotaged.OUT_OF_TIME:
                continue
            if said:
                raise SystemExit(f"{name} fails with no mutant:\n{said}")
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            tests.append(Test(program, name, seconds, set(map(int, log.read_text().split()))))
    return tests


def judge(number: int, tests: list[Test]) -> str:
    near = [test for test in tests if number in test.reaches]
    left = EFFORT
    for test in sorted(near, key=lambda it: (it.seconds + 0.02) * it.tried / it.caught):
        if test.seconds <= left:
            left -= test.seconds
            test.tried += 1
            settings = {**SETTINGS, "BUG": str(number)}
            if sabotaged.run(test.program, test.name, settings, 2 + int(3 * test.seconds)):
                test.caught += 1
                return "caught"
    return "survived" if near else "unreached"


def main() -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    sabotaged.refresh()
    command = ["cargo", "mutants", "--list", "--json", "--dir", sabotaged.ROOT, *sys.argv[1:]]
    mutants = json.loads(subprocess.check_output(command))
    switched = sorted(weave_all(mutants))
    print(f"{len(switched)} of {len(mutants)} mutants compile in one build", flush=True)
    tests = survey(sabotaged.build("machine", "pool"))

    random.Random(0).shuffle(switched)
    switched.sort(key=lambda it: [mutants[it]["file"].startswith(at) for at in FIRST].index(True))
    lists = (RESULTS / name for name in ["caught.txt", "previously_caught.txt"])
    known = {name for path in lists if path.exists() for name in path.read_text().splitlines()}
    verdicts: Counter[str] = Counter()
    for number in switched:
        name = mutants[number]["name"]
        verdict = "caught" if name in known else judge(number, tests)
        verdicts[verdict] += 1
        print(verdict, name, flush=True)
        if verdict == "caught" and name not in known:
            with (RESULTS / "caught.txt").open("a") as caught:
                print(name, file=caught)
    print(dict(verdicts))


if __name__ == "__main__":
    main()
