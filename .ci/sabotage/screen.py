#!/usr/bin/env python3
"""Tries the mutants that cargo-mutants lists, all in one build, against the quick tests.

Those that are caught are added to its own list, so `cargo mutants --iterate` builds only the rest.
"""

import json
import os
import random
import subprocess
import sys
from collections import Counter, defaultdict

import sabotaged
import suites
import switches

RESULTS = sabotaged.ROOT / "target" / "mutants.out"
# A mutant survives a suite once tests of so many processor seconds have passed with it.
EFFORT = float(os.environ.get("EFFORT", "0.5"))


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


def main() -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    sabotaged.refresh()
    command = ["cargo", "mutants", "--list", "--json", "--dir", sabotaged.ROOT, *sys.argv[1:]]
    mutants = json.loads(subprocess.check_output(command))
    switched = sorted(weave_all(mutants))
    print(f"{len(switched)} of {len(mutants)} mutants compile in one build", flush=True)
    tests = suites.survey(sabotaged.build(*suites.NAMES, optimization=1))

    # In this order, a run that is cut short has tried a random sample.
    random.Random(0).shuffle(switched)
    lists = (RESULTS / name for name in ["caught.txt", "previously_caught.txt"])
    known = {name for path in lists if path.exists() for name in path.read_text().splitlines()}
    verdicts: Counter[str] = Counter()
    for number in switched:
        name = mutants[number]["name"]
        verdict, suite = ("caught", "") if name in known else suites.judge(number, tests, EFFORT)
        verdicts[verdict] += 1
        print(verdict, name, suite, sep="\t", flush=True)
        if suite:
            with (RESULTS / "caught.txt").open("a") as caught:
                print(name, file=caught)
    print(dict(verdicts))


if __name__ == "__main__":
    main()
