"""Telling the pool of graph captures, where their libraries have no hook for that."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from ._imports import after_import
from ._native import Announcement, Device, expect_unannounced_captures


def announce_captures(
    owner: type, begin_name: str, end_name: str, locate: Callable[[Any], tuple[Device, int]]
) -> None:
    """Wraps the methods of `owner` that begin and end a capture.

    `locate` gives the device and the stream that an instance is about to capture. A fence on the
    whole device, for any thread's free, would otherwise end the capture in error.
    """
    begin, end = getattr(owner, begin_name), getattr(owner, end_name)

    def captures(instance: Any) -> list[tuple[Announcement, int]]:
        # Kept on the instance, so that one that is dropped while capturing ends them too.
        kept: list[tuple[Announcement, int]] = vars(instance).setdefault("_streampool_captures", [])
        return kept

    @wraps(begin)
    def begin_capture(instance: Any, *args: object, **kwargs: object) -> None:
        device, stream = locate(instance)
        captures(instance).append((Announcement(device), stream))
        try:
            begin(instance, *args, **kwargs)
        except BaseException:
            captures(instance).pop()
            raise

    @wraps(end)
    def end_capture(instance: Any) -> Any:
        if not captures(instance):
            return end(instance)
        announcement, stream = captures(instance).pop()
        announcement.show(stream)
        try:
            return end(instance)
        finally:
            announcement.show(stream)
            # A traceback would keep it alive.
            del announcement

    setattr(owner, begin_name, begin_capture)
    setattr(owner, end_name, end_capture)


# These capture in native code, where nothing can be wrapped.
_CAPTURING_LIBRARIES = ("jax", "warp")
# By module, the driver's own calls that begin a capture.
_RAW_CALLS = {
    "cuda.bindings.driver": ("cuStreamBeginCapture", "cuStreamBeginCaptureToGraph"),
    "cuda.bindings.runtime": ("cudaStreamBeginCapture", "cudaStreamBeginCaptureToGraph"),
    "cupy.cuda.runtime": ("streamBeginCapture",),
}


@cache
def look_out_for_other_captures() -> None:
    """Tells the pool as soon as the process may capture graphs that nobody announces."""
    actions: dict[str, Callable[[], None]] = {
        **dict.fromkeys(_CAPTURING_LIBRARIES, expect_unannounced_captures),
        **{module: partial(_wrap_raw_calls, module) for module in _RAW_CALLS},
    }
    for module, action in actions.items():
        if sys.modules.get(module) is None:
            after_import(module, action)
        else:
            action()


def _wrap_raw_calls(module: str) -> None:
    def telling(begin: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(begin)
        def call(*args: object, **kwargs: object) -> Any:
            expect_unannounced_captures()
            return begin(*args, **kwargs)

        return call

    names = vars(sys.modules[module])
    names.update({name: telling(names[name]) for name in _RAW_CALLS[module] if name in names})
