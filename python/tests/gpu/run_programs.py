"""Runs `random_programs` on the GPU, and prints a digest of each one's results as JSON.

It exits with 1 if any result differs from what the program's text implies.
"""

import argparse
import hashlib
import json
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from random_programs import MOST_READS, MOST_THREADS, STREAMS, program

# A read takes this many elements, from all over its array.
SAMPLES = 64
DELAY = r"""
extern "C" __global__ void delay(long long nanoseconds) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}
"""


class Runner:
    """One thread's streams, each of which both libraries use, and the steps of its scripts."""

    def __init__(self, torch, cupy, has_default_stream):
        self.torch, self.cupy = torch, cupy
        self.kernel, self.collector = cupy.RawKernel(DELAY, "delay"), ThreadPoolExecutor(1)
        ours = [torch.cuda.Stream() for _ in range(STREAMS - 1)]
        theirs = cupy.cuda.Stream(non_blocking=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self.streams = [(it, cupy.cuda.ExternalStream(it.cuda_stream)) for it in ours]
        self.streams.append((torch.cuda.ExternalStream(theirs.ptr), theirs))
        if has_default_stream:
            self.streams[0] = (torch.cuda.default_stream(), cupy.cuda.Stream.null)
        shared = torch.zeros(MOST_READS, SAMPLES, dtype=torch.int32, device="cuda")
        self.results = {"torch": shared, "cupy": cupy.from_dlpack(shared)}
        self.made, self.pool = {}, None

    def run(self, script):
        for number, (method, *arguments) in enumerate(script.steps):
            self.made[number] = getattr(self, method)(*arguments)

    def finish(self, script):
        """Call it when the device is idle."""
        self.made.clear()
        self.pool = None
        return self.results["torch"][: len(script.expected)].cpu().numpy()

    def on(self, library, stream):
        ours, theirs = self.streams[stream]
        return self.torch.cuda.stream(ours) if library == "torch" else theirs

    def create(self, library, stream, count, value):
        with self.on(library, stream):
            if library == "cupy":
                return (self.cupy.full(count, value, "i4"),)
            return (self.torch.full((count,), value, dtype=self.torch.int32, device="cuda"),)

    def create_in_pool(self, *what):
        self.pool = self.pool or self.torch.cuda.MemPool()
        with self.torch.cuda.use_mem_pool(self.pool):
            return self.create(*what)

    def create_in_graph(self, library, stream, count, value):
        graph = self.torch.cuda.CUDAGraph()
        with self.on(library, stream):
            graph.capture_begin()
            array = self.create(library, stream, count, value - 1)[0] + 1
            graph.capture_end()
            graph.replay()
        return array, graph

    def derive(self, library, stream, name):
        with self.on(library, stream):
            return (self.made[name][0] + 1,)

    def read(self, library, stream, name, row):
        array = self.made[name][0]
        with self.on(library, stream):
            self.results[library][row] = array[:: len(array) // SAMPLES][:SAMPLES]

    def declare(self, name, stream):
        self.made[name][0].record_stream(self.streams[stream][0])

    def free(self, library, current, name):
        with self.on(library, current):
            del self.made[name]

    def free_on_another_thread(self, name):
        self.collector.submit(self.made.__delitem__, name).result()

    def record(self, stream):
        return self.streams[stream][0].record_event()

    def wait(self, stream, event):
        self.streams[stream][0].wait_event(self.made[event])

    def delay(self, stream, microseconds):
        with self.on("cupy", stream):
            self.kernel((1,), (1,), (self.cupy.int64(1000 * microseconds),))

    def pause(self, microseconds):
        time.sleep(microseconds / 1e6)

    def synchronize(self, stream):
        self.streams[stream][0].synchronize()

    def empty_cache(self, library):
        if library == "torch":
            self.torch.cuda.empty_cache()
        else:
            self.cupy.get_default_memory_pool().free_all_blocks()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocator", choices=["native", "streampool"])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--no-private-pools", action="store_true", help="for the pluggable hook")
    options = parser.parse_args()
    if options.allocator == "streampool":
        import streampool

        streampool.install()
    import cupy
    import torch

    runners = [Runner(torch, cupy, index == 0) for index in range(MOST_THREADS)]
    digests, wrong = {}, []
    with ThreadPoolExecutor(MOST_THREADS) as threads:
        for seed in range(options.first, options.first + options.count):
            scripts = program(seed, not options.no_private_pools)
            torch.cuda.synchronize()
            list(threads.map(Runner.run, runners, scripts))
            torch.cuda.synchronize()
            results = list(map(Runner.finish, runners, scripts))
            digests[seed] = hashlib.sha256(b"".join(it.tobytes() for it in results)).hexdigest()
            pairs = zip(results, scripts, strict=True)
            if any((script.expected != rows.T).any() for rows, script in pairs):
                wrong.append(seed)
                print(f"program {seed} is wrong", file=sys.stderr, flush=True)
            # Some programs start from an empty pool, and others from what the last ones left.
            if seed % 4 == 0:
                for library in ("torch", "cupy"):
                    runners[0].empty_cache(library)
    print(json.dumps({"backend": torch.cuda.get_allocator_backend(), "digests": digests}))
    print(f"{len(wrong)} of {options.count} programs are wrong", file=sys.stderr)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
