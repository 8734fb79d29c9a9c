"""Runs after the layer's own tests: its blocks are named by line, whoever has the GIL."""

import ctypes
import sys
import threading

import streampool

MIB = 1 << 20
released, holding = ctypes.CDLL(sys.argv[-1]), ctypes.PyDLL(sys.argv[-1])
released.leak.restype, released.is_waiting_to_leak.restype = ctypes.c_char_p, ctypes.c_bool
expected = {"thread pt_autograd_0 (no Python)": 8 * MIB}


def here(size):
    expected[f"holders.py:{sys._getframe(1).f_lineno}"] = size
    return size


before = streampool.holders()
released.leak(here(2 * MIB))
holding.leak(here(4 * MIB))
released.leak_in_a_pool(here(6 * MIB))
holding.leak_as_autograd(8 * MIB)

# This would hang if an allocation needed the GIL.
other = threading.Thread(target=lambda: released.leak_when_told(here(10 * MIB)))
other.start()
while not released.is_waiting_to_leak():
    pass
holding.tell_to_leak_and_wait()
other.join()

growth = streampool.holders().since(before)
assert {name.rpartition("/")[2]: size for name, size in growth.lines.items()} == expected, growth
assert growth.libraries == {"PyTorch": 30 * MIB}, growth
[(name, size)] = growth.graph_pools.items()
assert name.startswith("(0, ") and size >= 6 * MIB, growth

streampool.Device("sim").default_pool().set_limit(256 * MIB)
while not (error := released.leak(here(32 * MIB))):
    pass
start, _, largest, *_ = error.decode().splitlines()
assert start.startswith("CUDA out of memory. Tried to allocate 32.00 MiB. GPU 0 has a total"), error
assert largest.endswith(list(expected)[-1]), error
