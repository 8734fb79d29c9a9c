"""Seeded programs that are right by PyTorch's and CuPy's rules for streams, and by nothing more.

An array is written once, on the stream that allocates it, and read on any stream behind a delay.
Few reads are declared. The array's library and stream wait for the others only just before they
allocate again, which is all that those libraries ask. This file writes the programs, and needs no
GPU; `run_programs.py` runs them.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field

LIBRARIES = ("torch", "cupy")
# Each thread has this many streams of its own.
STREAMS = 4
MOST_THREADS = 3
MOST_READS = 64
# In elements of four bytes, for each thread.
MOST_LIVE = 32 << 20


@dataclass
class Array:
    library: str
    stream: int
    count: int
    value: int
    # The event after its writing, and those after the reads that its allocator knows nothing of.
    written: int
    undeclared: list[int] = field(default_factory=list)


class Script:
    """One thread's steps, each a method of `run_programs.Runner` and its arguments."""

    def __init__(self, dice, may_capture, may_use_pools):
        self.dice, self.may_capture, self.may_use_pools = dice, may_capture, may_use_pools
        self.steps, self.expected, self.arrays, self.sizes = [], [], {}, []
        # By library and stream: reads of freed arrays, which that pair has yet to wait for.
        self.owed = defaultdict(list)
        self.libraries = dice.choice([LIBRARIES, LIBRARIES, LIBRARIES[:1], LIBRARIES[1:]])
        choices = {self.create: 8, self.read: 7, self.free: 6, self.derive: 2, self.disturb: 3}
        for _ in range(dice.randint(30, 70)):
            [write] = dice.choices(list(choices), list(choices.values()))
            write()

    def add(self, *step):
        """Returns the step's number, which names what it makes."""
        self.steps.append(step)
        return len(self.steps) - 1

    def stream(self):
        return self.dice.randrange(STREAMS)

    def size(self):
        """Sizes recur, so that freed memory fits. Others leave holes, so that pages move."""
        if not self.sizes or self.dice.random() < 0.4:
            self.sizes.append(int(2 ** self.dice.uniform(*self.dice.choice([(7, 18), (18, 23)]))))
            return self.sizes[-1]
        return self.dice.choice(self.sizes[-4:])

    def prepare(self, library, stream, count, keep=None):
        """Makes room for an array, and waits for what its library's rule demands."""
        while sum(array.count for array in self.arrays.values()) + count > MOST_LIVE:
            self.free(self.dice.choice([name for name in self.arrays if name != keep]))
        for event in self.owed.pop((library, stream), []):
            self.add("wait", stream, event)

    def keep(self, name, library, stream, count, value):
        self.arrays[name] = Array(library, stream, count, value, self.add("record", stream))

    def create(self):
        library, stream, count = self.dice.choice(self.libraries), self.stream(), self.size()
        value, roll = self.dice.randrange(1 << 30), self.dice.random()
        self.prepare(library, stream, count)
        how = "create"
        # The first stream may be the default one, which cannot be captured.
        if roll < 0.05 and self.may_capture and stream and library == "torch":
            how = "create_in_graph"
        elif roll < 0.15 and self.may_use_pools and library == "torch":
            how = "create_in_pool"
        self.keep(self.add(how, library, stream, count, value), library, stream, count, value)

    def pick(self):
        """Mostly a recent array."""
        names = list(self.arrays)
        return self.dice.choice(names[-2:] if self.dice.random() < 0.6 else names)

    def use(self, name, stream, *step):
        array = self.arrays[name]
        self.add("wait", stream, array.written)
        if self.dice.random() < 0.7:
            self.add("delay", stream, self.dice.randint(500, 3000))
        made = self.add(*step)
        if array.library == "torch" and self.dice.random() < 0.15:
            self.add("declare", name, stream)
        elif stream != array.stream:
            array.undeclared.append(self.add("record", stream))
        return made

    def read(self):
        if not self.arrays or len(self.expected) == MOST_READS:
            return
        name, stream = self.pick(), self.stream()
        array = self.arrays[name]
        self.use(name, stream, "read", array.library, stream, name, len(self.expected))
        self.expected.append(array.value)
        if self.dice.random() < 0.6:
            self.free(name)

    def derive(self):
        if not self.arrays:
            return
        name, stream = self.pick(), self.stream()
        source = self.arrays[name]
        self.prepare(source.library, stream, source.count, keep=name)
        made = self.use(name, stream, "derive", source.library, stream, name)
        self.keep(made, source.library, stream, source.count, source.value + 1)
        if self.dice.random() < 0.6:
            self.free(name)

    def free(self, name=None):
        if not self.arrays:
            return
        name = self.pick() if name is None else name
        array = self.arrays.pop(name)
        self.owed[array.library, array.stream] += array.undeclared
        # As a garbage collector may, with any stream current or on another thread.
        if self.dice.random() < 0.3:
            self.add("free_on_another_thread", name)
        else:
            self.add("free", array.library, self.stream(), name)

    def disturb(self):
        roll = self.dice.random()
        if roll < 0.1:
            self.add("empty_cache", self.dice.choice(LIBRARIES))
        elif roll < 0.4:
            self.add("synchronize", self.stream())
        else:
            self.add("pause", self.dice.randint(50, 400))


def program(seed, private_pools=True):
    """The scripts of threads that run side by side."""
    dice = random.Random(seed)
    threads = dice.choice([1, 1, 2, MOST_THREADS])
    # Natively, another thread's allocation would end a capture, and its trim is refused in a pool.
    alone = threads == 1
    return [Script(dice, alone, alone and private_pools) for _ in range(threads)]
