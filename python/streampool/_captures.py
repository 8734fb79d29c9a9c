"""Announcing the graph captures of libraries that have no hook for them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ._native import Announcement, Device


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
