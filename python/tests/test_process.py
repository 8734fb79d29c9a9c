"""Threads, forks and exits."""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import streampool
from streampool import Pool

WAITS = {
    "queue": lambda buffer: buffer.queue.synchronize(),
    "event": lambda buffer: buffer.queue.record().synchronize(),
    "device": lambda buffer: buffer.device.synchronize(),
    "read": lambda buffer: buffer.read(),
    "write": lambda buffer: buffer.write(b"x"),
    "dlpack": lambda buffer: buffer.__dlpack__(),
}


@contextlib.contextmanager
def blocked(call, release):
    """Has another thread wait in `call` for as long as this lasts."""
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(call)
        try:
            time.sleep(0.1)
            yield
            assert not waiting.done()
        finally:
            release()
        waiting.result()


# With the GIL held, nobody could release the queue, and the test would hang.
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_lets_other_threads_run(host, hold, wait):
    pool, queue = Pool(host), host.create_queue()
    buffer = pool.alloc(queue, 8)
    with blocked(lambda: wait(buffer), hold(queue)):
        assert pool.stats().used == 256


def test_the_last_attempt_of_an_allocation_lets_other_threads_run(host, hold):
    pool, queue = Pool(host, limit="2MiB"), host.create_queue()
    release = hold(queue)
    pool.alloc(queue, 2 << 20).fill(1)
    with blocked(lambda: pool.alloc_sync(2 << 20), release):
        assert pool.stats().used == 0
    assert pool.stats().host_waits == 1


def test_a_free_during_another_threads_read_comes_after_it(host, hold):
    pool, queue = Pool(host), host.create_queue()
    buffer = pool.alloc(queue, 8)
    with blocked(buffer.read, hold(queue)):
        buffer.free()
        assert pool.stats().used == 256
    assert pool.stats().used == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_touches_nothing_even_if_a_lock_was_held(host, hold):
    pool, queue = Pool(host), host.create_queue()
    buffer, spare = pool.alloc(queue, 8), pool.alloc_sync(8)
    spare.fill(3)
    with blocked(buffer.read, hold(queue)):
        child = os.fork()
        if child == 0:
            status = 1
            try:
                for call in [buffer.read, queue.synchronize, pool.trim, host.create_queue]:
                    pytest.raises(streampool.ForkedError, call)
                buffer.free()
                del spare, pool
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
    assert spare.read() == b"\3" * 8


def test_threads_share_buffers_without_harm(host):
    pool, queues = Pool(host), [host.create_queue() for _ in range(3)]
    slots = [pool.alloc(queues[0], 4096, zeroed=True) for _ in range(4)]
    start = threading.Barrier(4)

    def work(seed):
        choose = random.Random(seed).choice
        start.wait()
        for _ in range(400):
            buffer, queue = choose(slots), choose(queues)
            # Shared buffers hold only zeros, so a 1 is a block that was reused too early.
            pool.alloc(queue, 4096).fill(1)
            with contextlib.suppress(streampool.MisuseError):
                buffer.copy_from(choose(slots))
                buffer.move_to(queue)
                array = np.from_dlpack(buffer)
                slots[seed].free()
                assert not array.any()
                assert not any(choose(slots).read())
            slots[seed] = pool.alloc(queue, 4096, zeroed=True)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    slots.clear()
    assert pool.stats().used == 0


def test_the_interpreter_exits_quietly_with_everything_in_use(python):
    program = """
        import threading, numpy, streampool

        device = streampool.Device("host")
        pool, queue = streampool.Pool(device), device.create_queue()
        array, capsule = numpy.from_dlpack(pool.alloc(queue, 8)), pool.alloc_sync(8).__dlpack__()
        cycle = [pool.alloc(queue, 8), queue.record()]
        cycle.append(cycle)

        class Late:
            def __del__(self, pool=pool, error=streampool.MisuseError):
                try:
                    pool.alloc_sync(8).read(offset=9)
                except error:
                    print("finalised")

        streampool.late = Late()
        del Late

        def churn(pool=pool, queue=device.create_queue()):
            while True:
                pool.alloc(queue, 4096).read()

        for _ in range(2):
            threading.Thread(target=churn, daemon=True).start()
    """
    for _ in range(5):
        done = python(program)
        assert (done.stdout, done.stderr) == ("finalised\n", "")
