"""torch_memory_saver's regions, pauses and resumes, as streampool's tags, sleeps and wakes.

That package's public object hands each call to an inner one, which this replaces.
"""

import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from .. import _native
from .._errors import Error
from .._pools import DevicePools

_pools = DevicePools("hip" if torch.version.hip else "cuda")
_NEVER_PAUSED = "torch_memory_saver disabled"
# Those with a backup come first in a pause, so that nothing is lost if there is no room for it.
_BACKUPS = _HOST, _DISK, _NONE = "a backup", "a backup on the disk", "no backup"


def install() -> None:
    """Takes over the package, which has been imported."""
    package = sys.modules["torch_memory_saver"]
    inner = getattr(package, "entrypoint", None)
    if not hasattr(inner, "_TorchMemorySaverImpl") or package.torch_memory_saver._impl is not None:
        warnings.warn(
            "streampool could not take over torch_memory_saver, which is already in use or of an "
            'unknown version. Its pause() frees PyTorch\'s memory only with hook_mode = "torch".',
            RuntimeWarning,
            stacklevel=2,
        )
        return
    package.entrypoint._TorchMemorySaverImpl = Saver


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


@dataclass(frozen=True)
class _Region:
    """How one thread's new blocks are paused."""

    tag: str = "default"
    pauses: bool = False
    cpu_backup: bool = False
    disk_backup: bool = False
    backend: str = "pinned"

    @property
    def key(self) -> tuple[str, str]:
        return self.tag, _HOST if self.cpu_backup else _DISK if self.disk_backup else _NONE


class _Library:
    """The functions of the package's C library, which programs also call themselves.

    If the real library is preloaded it hears of each, as it has what others got from `cudaMalloc`.
    """

    def __init__(self) -> None:
        paths = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
        preloaded = [path for path in paths if "torch_memory_saver" in path]
        self._real = ctypes.CDLL(preloaded[0]) if preloaded else None
        self._outermost = _Region(
            pauses=_is_set("TMS_INIT_ENABLE"),
            cpu_backup=_is_set("TMS_INIT_ENABLE_CPU_BACKUP"),
            disk_backup=_is_set("TMS_INIT_ENABLE_DISK_BACKUP"),
            backend=os.environ.get("TMS_INIT_CPU_BACKUP_BACKEND") or "pinned",
        )
        # Our tag for each of theirs, by its sort of backup. Where all memory pauses, that is
        # the blocks with no tag, which keep the fast path.
        self._tags = {self._outermost.key: ""} if self._outermost.pauses else {}
        self._paused: set[str] = set()
        self._thread = threading.local()
        self._keeps_backups = _is_set("TMS_RETAIN_CPU_BACKUP")
        self._folder = os.environ.get("TMS_DISK_BACKUP_DIR", "/tmp")

    @property
    def region(self) -> _Region:
        return getattr(self._thread, "region", self._outermost)

    def enter(self, region: _Region) -> None:
        if self.region != self._outermost:
            _native.pop_tag()
        if region != self._outermost:
            _native.push_tag(self._tag_of(region))
        self._thread.region = region
        self._forward("tms_set_current_tag", region.tag.encode())
        self._forward("tms_set_interesting_region", ctypes.c_bool(region.pauses))
        self._forward("tms_set_enable_cpu_backup", ctypes.c_bool(region.cpu_backup))
        self._forward("tms_set_enable_disk_backup", ctypes.c_bool(region.disk_backup))

    def _tag_of(self, region: _Region) -> str:
        if not region.pauses:
            return _NEVER_PAUSED if self._outermost.pauses else ""
        tag, backup = region.key
        if any((tag, other) in self._tags for other in _BACKUPS):
            tag += f" with {backup}"
        return self._tags.setdefault(region.key, tag)

    def _forward(self, function: str, *arguments: object) -> None:
        # Older releases lack some.
        with suppress(AttributeError):
            getattr(self._real, function)(*arguments)

    def _ours(self, tag: bytes | None, *backups: str) -> list[str]:
        return [
            ours
            for (theirs, backup), ours in list(self._tags.items())
            if backup in backups and (not tag or theirs.encode() == tag)
        ]

    def tms_pause(self, tag: bytes | None) -> int:
        awake, before = 0, set(self._paused)
        try:
            for backup in _BACKUPS:
                tags, folder = self._ours(tag, backup), self._folder if backup == _DISK else None
                self._paused.update(tags)
                awake += _native.sleep(tags, backup != _NONE, folder).awake if tags else 0
        except Error:
            # A caller that goes on must find all of it as it was.
            self._wake([it for it in self._paused if it not in before])
            raise
        if awake:
            warnings.warn(
                f"streampool left {awake:,} bytes on the GPU, since they are pinned, on slabs, "
                "or shared with another process",
                RuntimeWarning,
                stacklevel=4,
            )
        self._forward("tms_pause", tag)
        return 0

    def _wake(self, tags: list[str]) -> None:
        if tags:
            _native.wake(tags, self._keeps_backups)
        self._paused.difference_update(tags)

    def tms_resume(self, tag: bytes | None) -> int:
        self._wake(self._ours(tag, *_BACKUPS))
        self._forward("tms_resume", tag)
        return 0

    def set_memory_margin_bytes(self, size: int) -> None:
        _native.set_headroom(_pools[torch.cuda.current_device()], size)

    def tms_set_retain_cpu_backup(self, value: bool) -> None:
        self._keeps_backups = bool(value)

    def tms_get_retain_cpu_backup(self) -> bool:
        return self._keeps_backups

    def tms_set_interesting_region(self, value: bool) -> None:
        self.enter(replace(self.region, pauses=bool(value)))

    def tms_get_interesting_region(self) -> bool:
        return self.region.pauses

    def tms_set_current_tag(self, tag: bytes) -> None:
        self.enter(replace(self.region, tag=tag.decode()))

    def tms_get_current_tag(self) -> bytes:
        return self.region.tag.encode()

    def tms_set_enable_cpu_backup(self, value: bool) -> None:
        self.enter(replace(self.region, cpu_backup=bool(value)))

    def tms_get_enable_cpu_backup(self) -> bool:
        return self.region.cpu_backup

    def tms_get_enable_disk_backup(self) -> bool:
        return self.region.disk_backup

    def tms_get_cpu_backup_backend(self) -> bytes:
        return self.region.backend.encode()

    def tms_set_disk_backup_dir(self, folder: bytes) -> None:
        self._folder = folder.decode()
        self._forward("tms_set_disk_backup_dir", folder)


class Saver:
    """Both modes are the same here, and neither needs anything preloaded."""

    _is_xpu = False

    def __init__(self, hook_mode: str = "preload") -> None:
        self._hook_mode, self._library = hook_mode, _Library()
        self._binary_wrapper = SimpleNamespace(cdll=self._library)

    @contextmanager
    def _within(self, region: _Region) -> Iterator[None]:
        outer = self._library.region
        self._library.enter(region)
        try:
            yield
        finally:
            self._library.enter(outer)

    @contextmanager
    def region(
        self,
        tag: str,
        enable_cpu_backup: bool,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        backend = cpu_backup_backend or self._library.region.backend
        with self._within(_Region(tag, True, enable_cpu_backup, enable_disk_backup, backend)):
            yield

    @contextmanager
    def cuda_graph(
        self, cuda_graph: Any, pool: Any, stream: Any, capture_error_mode: str, **region: Any
    ) -> Iterator[None]:
        capture = torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode)
        with capture, self.region(**region):
            yield

    @contextmanager
    def disable(self) -> Iterator[None]:
        with self._within(replace(self._library.region, pauses=False)):
            yield
        # A paused job counts on what it has used here going back to the driver.
        torch.cuda.empty_cache()

    def pause(self, tag: str | None) -> None:
        self._library.tms_pause(tag.encode() if tag else None)

    def resume(self, tag: str | None) -> None:
        self._library.tms_resume(tag.encode() if tag else None)

    def get_cpu_backup(self, x: Any, zero_copy: bool = False) -> Any:
        if not (x.is_cuda and x.is_contiguous()):
            raise ValueError("only a contiguous tensor on the GPU has a backup")
        address = x.nbytes and _native.backup_of(_pools[x.device.index], x.data_ptr(), x.nbytes)
        if not address:
            return None
        saved = (ctypes.c_uint8 * x.nbytes).from_address(address)
        tensor = torch.frombuffer(saved, dtype=torch.uint8).view(x.dtype).view(x.shape)
        return tensor if zero_copy else tensor.clone()
