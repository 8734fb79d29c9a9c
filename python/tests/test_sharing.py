import time

import numpy as np
import pytest
import streampool
from streampool import Pool

IMPORTER = """
import sys, numpy, streampool
device = streampool.Device("host")
opened = device.open(device.create_queue(), bytes.fromhex(sys.argv[1]))
assert (opened.size, opened.kind, opened.read(size=2)) == (4096, "device", b"\\1\\1")
opened.fill(2)
opened.write(b"hi", offset=1)
array = numpy.from_dlpack(opened)
"""


@pytest.mark.parametrize("end", ["opened.close(); array[0]", ""], ids=["closed", "left open"])
def test_another_process_works_on_the_same_bytes_and_gives_them_back(host, python, end):
    pool = Pool(host, shareable=True)
    buffer = pool.alloc(host.create_queue(), 4096, isolated=True)
    buffer.fill(1)
    handle = buffer.export()
    assert python(["-c", IMPORTER + end, handle.hex()]).stderr == ""
    deadline = time.monotonic() + 30
    while pool.is_open(handle):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert buffer.read(size=4) == b"\2hi\2"


def test_an_open_block_outlives_its_free_and_its_close(host):
    pool, queue = Pool(host, shareable=True), host.create_queue()
    with pool.alloc(queue, 4096) as buffer:
        buffer.fill(4)
        opened = host.open(queue, buffer.export())
    with opened:
        array = np.from_dlpack(opened)
    with pytest.raises(streampool.MisuseError, match="closed"):
        opened.read()
    host.synchronize()
    pool.alloc(queue, 4096).fill(5)
    host.synchronize()
    assert (set(array), pool.stats().exported) == ({4}, 4096)
    del array
    host.synchronize()
    assert pool.stats().exported == 0


def test_bad_handles_are_refused(device):
    pool, queue = Pool(device, shareable=True), device.create_queue()
    buffer = pool.alloc(queue, 8)
    handle = buffer.export()
    pool.withdraw(handle)
    for bad, why in [(handle, "stale"), (handle[:-1], "has 79"), (bytes(80), "not a streampool")]:
        with pytest.raises(streampool.ShareError, match=why):
            device.open(queue, bad)
    with pytest.raises(streampool.Error, match="shareable"):
        Pool(device).alloc(queue, 8).export()
