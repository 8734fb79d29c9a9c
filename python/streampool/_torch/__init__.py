"""Puts PyTorch on streampool. Nothing here imports `torch` until it is called."""

import ctypes
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

from .._errors import TooLateError, UnsupportedError
from .._native import expect_legacy_ipc, prefer_sharing
from . import _build

_TOO_LATE = (
    "PyTorch has already started CUDA with another allocator. Call streampool.install() before "
    "the first CUDA tensor, or start the script with `python -m streampool run`."
)
_LOST = (
    "limits, history and snapshots, cudnn.benchmark, MemPool, "
    'torch.compile(mode="reduce-overhead") and sending tensors to other processes do not work, '
    "memory statistics are the whole pool's, and running out of memory is a plain RuntimeError"
)
_NCCL_REGISTERS_ALL = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"

_installed = False


def prepare() -> None:
    """Makes pools shareable, as `torch.multiprocessing` needs, unless the user has said."""
    prefer_sharing()


def check() -> None:
    """Raises `TooLateError` if `install` would. Changes nothing."""
    import torch

    if not _installed and torch.cuda.is_initialized():
        raise TooLateError(_TOO_LATE)


def refuse_fallback() -> None:
    """Raises `UnsupportedError` if `install` would use the pluggable hook, or has."""
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return
    try:
        _build.load()
    except _build.BuildError as error:
        raise UnsupportedError(f"PyTorch's full allocator could not be built: {error}") from error
    if _installed and torch.cuda.get_allocator_backend() != "streampool":
        raise UnsupportedError("an earlier install() has put PyTorch on the pluggable hook")


def install() -> None:
    """Makes streampool PyTorch's GPU allocator, if this build has one. Makes no driver call."""
    global _installed
    import torch

    check()
    if _installed or not (torch.version.cuda or torch.version.hip):
        return
    try:
        layer = _build.load()
    except _build.BuildError as error:
        from . import _hook

        if not _hook.install():
            raise TooLateError(_TOO_LATE) from None
        warnings.warn(
            f"streampool is on PyTorch's pluggable allocator hook, so {_LOST}. "
            f"The full allocator could not be built: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
    else:
        layer.streampool_torch_layer_install.restype = ctypes.c_bool
        if not layer.streampool_torch_layer_install():
            raise TooLateError(_TOO_LATE)
        prepare()
        _keep_nccl_off_moving_pages()
        _put_distributed_pools_on_slabs()
    _forget_pytorchs_backend()
    _installed = True
    take_over_memory_saver()


def _forget_pytorchs_backend() -> None:
    """PyTorch reads these at the first tensor, and asserts that they name the allocator in use."""
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        if name in os.environ:
            os.environ[name] = re.sub(r"\bbackend\s*:[^,]*,?", "", os.environ[name]).strip(", ")


def _keep_nccl_off_moving_pages() -> None:
    """PyTorch turns this off for its own expandable segments too: registrations would go stale."""
    names = (_NCCL_REGISTERS_ALL, _NCCL_REGISTERS_ALL.removeprefix("TORCH_"))
    values = [os.environ.pop(name, "0").lower() for name in names]
    if any(value not in ("0", "n", "no", "f", "false") for value in values):
        warnings.warn(
            f"{_NCCL_REGISTERS_ALL} is ignored, as streampool moves free pages. "
            "Register a MemPool with the process group instead.",
            RuntimeWarning,
            stacklevel=3,
        )


def _put_distributed_pools_on_slabs() -> None:
    """vLLM's and SGLang's all-reduce gives tensors of graphs to `cudaIpcGetMemHandle`, and NCCL
    may be asked to register a `MemPool`. Neither takes pages.
    """
    import torch
    from torch import distributed

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_distributed = distributed.is_available() and distributed.is_initialized()
            if is_distributed and distributed.get_world_size() > 1:
                expect_legacy_ipc()
            return method(*args, **kwargs)

        return call

    torch.cuda.CUDAGraph.capture_begin = watched(torch.cuda.CUDAGraph.capture_begin)
    torch.cuda.MemPool.__init__ = watched(torch.cuda.MemPool.__init__)


def take_over_memory_saver() -> None:
    """Puts torch_memory_saver on streampool, once both it and PyTorch have been imported."""
    if _installed and hasattr(sys.modules.get("torch_memory_saver"), "torch_memory_saver"):
        from . import _memory_saver

        _memory_saver.install()
