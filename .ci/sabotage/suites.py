"""The tests that a switched mutant meets: what each reaches, and which are worth their time."""

import re
import resource
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import sabotaged

NAMES = ["machine", "pool", "debugging", "conformance", "sharing", "warnings", "soundness"]
SEEDS = 800
SEEDED = ["--ignored", "--exact", "long_run::listed_seeds"]
# What runs as one test. No mutant is let near a real driver.
UNITS = {
    "machine": r"regressions::.*",
    "conformance": r"sim::\w+::\w+::|host::pages::.*fork.*",
    "sharing": r"(host|sim|local|faults|strangers)::.*",
}
# Their harness takes one filter, so they cannot share a process.
UNBATCHED = {"conformance", "sharing"}


@dataclass
class Test:
    name: str
    seconds: float
    reaches: set[int]


@dataclass
class Suite:
    name: str
    program: Path
    seeded: bool
    tests: list[Test]

    def run(self, names: list[str], settings: dict[str, str], seconds: float) -> str | None:
        if self.seeded:
            selection, settings = SEEDED, {**settings, "SEEDS": " ".join(names)}
        elif self.name in UNBATCHED:
            selection = [*names, "--skip=-sim::"]
        else:
            selection = ["--exact", *names]
        return sabotaged.run(self.program, selection, settings, 2 + int(3 * seconds))

    def survey(self, names: list[str]) -> None:
        """Runs each test with no mutant, and keeps those that take under two seconds."""
        log = sabotaged.PLACE / "reached"
        for name in names:
            log.write_text("")
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            said = self.run([name], {"REACHED": str(log)}, 0)
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            if not said:
                self.tests.append(Test(name, seconds, set(map(int, log.read_text().split()))))
            elif said != sabotaged.OUT_OF_TIME:
                raise SystemExit(f"{self.name} {name} fails with no mutant:\n{said}")
        if self.name not in UNBATCHED:
            start = 0.9 * min(test.seconds for test in self.tests)
            for test in self.tests:
                test.seconds -= start
        if not self.seeded:
            self.tests.sort(key=lambda it: it.seconds)

    def batches(self, mutant: int, effort: float) -> Iterator[list[Test]]:
        """Tests of about `effort` seconds that reach a mutant, by the process that runs them."""
        chosen: list[Test] = []
        for test in self.tests:
            if mutant in test.reaches and (test.seconds <= effort or not chosen):
                chosen.append(test)
                effort -= test.seconds
        # Most mutants fall to the first few programs.
        cut = 12 if self.seeded else 0
        parts = [[it] for it in chosen] if self.name in UNBATCHED else [chosen[:cut], chosen[cut:]]
        return filter(None, parts)


def survey(programs: list[Path]) -> list[Suite]:
    suites = [Suite("seeds", programs[0], True, [])]
    suites[0].survey([str(seed) for seed in range(SEEDS)])
    for name, program in zip(NAMES, programs, strict=True):
        listed = subprocess.check_output([program, "--list"], text=True)
        units = (re.match(UNITS.get(name, ".*"), it) for it in re.findall(r"(.*): test", listed))
        suites.append(Suite(name, program, False, []))
        suites[-1].survey(sorted({unit[0] for unit in units if unit}))
    return suites


def judge(mutant: int, suites: list[Suite], effort: float) -> tuple[str, str]:
    """A mutant's verdict, and the suite that caught it."""
    verdict = "unreached"
    for suite in suites:
        for batch in suite.batches(mutant, effort):
            names, seconds = [it.name for it in batch], sum(it.seconds for it in batch)
            if said := suite.run(names, {"BUG": str(mutant)}, seconds):
                return "timeout" if said == sabotaged.OUT_OF_TIME else "caught", suite.name
            verdict = "survived"
    return verdict, ""
