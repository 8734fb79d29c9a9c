"""Puts PyTorch on streampool through its pluggable allocator: pytorch.py PATH/libstreampool.so."""

import ctypes
import sys

import torch

path = sys.argv[1]
allocator = torch.cuda.CUDAPluggableAllocator(
    path, "streampool_torch_alloc", "streampool_torch_free"
)
torch.cuda.change_current_allocator(allocator)

# Without these, `record_stream` and `empty_cache` silently do nothing.
library, hooks = ctypes.CDLL(path), allocator.allocator()
hooks.set_record_stream_fn(
    ctypes.cast(library.streampool_torch_record_stream, ctypes.c_void_p).value
)
hooks.set_reset_fn(ctypes.cast(library.streampool_torch_empty_cache, ctypes.c_void_p).value)

print(int(torch.ones(42, device="cuda").sum()))
