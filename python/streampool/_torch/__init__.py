"""Puts PyTorch on streampool. Nothing here imports `torch` until it is called."""

import ctypes
import os
import re
import warnings

from .. import _library
from .._errors import TooLateError
from . import _build

_TOO_LATE = (
    "PyTorch has already started CUDA with another allocator. Call streampool.install() before "
    "the first CUDA tensor, or start the script with `python -m streampool run`."
)
_LOST = (
    "memory statistics, limits, history and snapshots, cudnn.benchmark, MemPool, "
    'torch.compile(mode="reduce-overhead") and sending tensors to other processes do not work, '
    "and running out of memory is a plain RuntimeError"
)
_NCCL_REGISTERS_ALL = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"

_installed = False


def prepare() -> None:
    """Makes default pools shareable, as `torch.multiprocessing` needs, unless the user has said."""
    settings = os.environ.get("STREAMPOOL", "")
    if not re.search(r"(^|,)\s*shareable\b", settings):
        os.environ["STREAMPOOL"] = f"shareable=true,{settings}".rstrip(",")


def check() -> None:
    """Raises `TooLateError` if `install` would. Changes nothing."""
    import torch

    if not _installed and torch.cuda.is_initialized():
        raise TooLateError(_TOO_LATE)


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
        _install_hook()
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
    _forget_pytorchs_backend()
    _installed = True


def _install_hook() -> None:
    import torch

    path = str(_library.path())
    library = ctypes.CDLL(path)
    allocator = torch.cuda.CUDAPluggableAllocator(
        path, "streampool_torch_alloc", "streampool_torch_free"
    )

    def address(name: str) -> int | None:
        return ctypes.cast(library[name], ctypes.c_void_p).value

    # Without these, `record_stream` and `empty_cache` silently do nothing.
    allocator.allocator().set_record_stream_fn(address("streampool_torch_record_stream"))
    allocator.allocator().set_reset_fn(address("streampool_torch_empty_cache"))
    try:
        torch.cuda.change_current_allocator(allocator)
    except RuntimeError as error:
        raise TooLateError(_TOO_LATE) from error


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
