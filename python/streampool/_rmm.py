"""RMM's device memory, through a callback resource.

A native resource would have to be compiled against each release of RMM and CCCL.
"""

import ctypes
from typing import Any

from rmm import mr

from ._errors import TooLateError
from ._native import Block, expect_plain_copies
from ._pools import DevicePools

# Counting the devices would start the driver, and RMM takes a resource for any ordinal.
_ORDINALS = range(32)


def check() -> None:
    if any(type(mr.get_per_device_resource(n)) is not mr.CudaMemoryResource for n in _ORDINALS):
        raise TooLateError("RMM has been given another memory resource")


def install() -> None:
    expect_plain_copies()
    pools = DevicePools("cuda")
    for ordinal in _ORDINALS:
        mr.set_per_device_resource(ordinal, _resource(pools, ordinal))


def _resource(pools: DevicePools, ordinal: int) -> Any:
    # The callbacks run until the last buffer has gone, which is after modules are emptied at exit.
    blocks: dict[int, Block] = {}
    on_stream = Block.on_stream

    def allocate(size: int, stream: Any) -> int:
        block = on_stream(pools[ordinal], size, stream.__cuda_stream__()[1], rmm=True)
        blocks[block.ptr] = block
        return block.ptr

    def deallocate(ptr: int, size: int, stream: Any) -> None:
        if ptr:
            blocks.pop(ptr).free_on(stream.__cuda_stream__()[1])

    resource = mr.CallbackMemoryResource(allocate, deallocate)
    # RMM's C++ side calls them, and counts no reference.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource
