import ctypes
import threading

import numpy as np
import pytest
import streampool
from streampool import Pool


class Unversioned:
    """Stands between us and NumPy as a consumer from before DLPack 1.0 would."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __dlpack__(self, stream=None):
        return self.buffer.__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
def test_an_array_shows_the_buffers_own_bytes(host, kind):
    buffer = Pool(host, kind).alloc(host.create_queue(), 12)
    buffer.fill(3)
    assert buffer.__dlpack_device__() == (1, 0)
    array = np.from_dlpack(buffer)
    assert (array.dtype, array.tolist(), array.ctypes.data) == (np.uint8, [3] * 12, buffer.ptr)
    array[:2] = 9
    assert buffer.read(size=3) == b"\x09\x09\3"


@pytest.mark.parametrize("wrap", [lambda buffer: buffer, Unversioned])
def test_an_array_keeps_a_freed_buffer(host, wrap):
    pool, queue = Pool(host), host.create_queue()
    with pool.alloc(queue, 4096) as buffer:
        buffer.fill(1)
        array = np.from_dlpack(wrap(buffer))
    pool.alloc(queue, 4096).fill(2)
    host.synchronize()
    pool.trim()
    assert (array.sum(), pool.stats().used) == (4096, 4096)
    del array
    assert pool.stats().used == 0


@pytest.mark.parametrize(("version", "name"), [(None, "dltensor"), ((1, 3), "dltensor_versioned")])
def test_a_capsule_that_nobody_takes_lets_go(host, version, name):
    pool = Pool(host)
    capsule = pool.alloc_sync(256).__dlpack__(max_version=version)
    assert (f'"{name}"' in repr(capsule), pool.stats().used) == (True, 256)
    del capsule
    assert pool.stats().used == 0


def test_a_consumer_may_let_go_on_a_thread_that_python_does_not_know(host):
    pool, libc, api = Pool(host), ctypes.CDLL(None), ctypes.PyDLL(None)
    capsule = ctypes.py_object(pool.alloc_sync(256).__dlpack__(max_version=(1, 0)))
    api.PyCapsule_GetPointer.restype = ctypes.POINTER(ctypes.c_void_p)
    tensor = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    api.PyCapsule_SetName(capsule, None)
    del capsule
    assert pool.stats().used == 256

    thread, deleter = ctypes.c_ulong(), ctypes.c_void_p(tensor[2])
    assert libc.pthread_create(ctypes.byref(thread), None, deleter, tensor) == 0
    # This call keeps the GIL.
    assert api.pthread_join(thread, None) == 0
    assert pool.stats().used == 0


def test_the_host_waits_for_the_buffers_queue(host, hold):
    queue = host.create_queue()
    buffer = Pool(host).alloc(queue, 64)
    release = hold(queue)
    buffer.fill(6)
    threading.Timer(0.2, release).start()
    assert np.from_dlpack(buffer).tolist() == [6] * 64


@pytest.mark.parametrize("lent", [False, True])
def test_a_lent_block_is_not_reused_before_every_queue_is_done(host, hold, lent):
    pool, queue = Pool(host), host.create_queue()
    with pool.alloc(queue, 4096) as buffer:
        address = np.from_dlpack(buffer).ctypes.data if lent else buffer.ptr
        hold(host.create_queue())
    assert (pool.alloc(queue, 4096).ptr != address) == lent


def test_an_empty_buffer_is_an_empty_array(host):
    assert np.from_dlpack(Pool(host).alloc_sync(0)).shape == (0,)


def test_what_cannot_be_lent_is_refused(host):
    buffer = Pool(host).alloc_sync(8)
    for arguments in [{"copy": True}, {"dl_device": (2, 0)}]:
        with pytest.raises(BufferError, match="no copy"):
            buffer.__dlpack__(**arguments)
    with pytest.raises(ValueError, match="stream=None"):
        buffer.__dlpack__(stream=1)
    assert not hasattr(buffer, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="sim"):
        Pool(streampool.Device("sim")).alloc_sync(8).__dlpack__()
