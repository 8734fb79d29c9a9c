"""Tags, and putting their memory to sleep."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from . import _native
from ._values import Slept


@contextmanager
def tag(name: str) -> Iterator[None]:
    """Gives a tag to the device memory that this thread allocates inside, from any library or pool.

    Such blocks share no page with others, and can sleep together. Tags nest, and the innermost
    counts. The empty name stands for no tag.
    """
    _native.push_tag(name)
    try:
        yield
    finally:
        _native.pop_tag()


def sleep(*tags: str, backup: bool = True) -> Slept:
    """Gives the driver the device memory of the blocks with these tags, or with no tags of all.

    It waits for the device, and with `backup` saves the bytes on the host. No thread may launch
    work on those blocks until they wake. After an error, nothing has gone to sleep.
    """
    _warn_of_unknown(tags)
    return _native.sleep(tags, backup)


def wake(*tags: str, keep_backup: bool = False) -> None:
    """Gives memory again to the sleeping blocks with these tags, or with no tags to all.

    They have their old addresses, and the bytes that were saved. With `keep_backup`, the host
    memory stays for the next sleep. After an error they are all still asleep, with their backups.
    """
    _warn_of_unknown(tags)
    _native.wake(tags, keep_backup)


def _warn_of_unknown(tags: tuple[str, ...]) -> None:
    for name in tags:
        if not _native.is_known_tag(name):
            warnings.warn(f"the tag {name!r} has never been used", RuntimeWarning, stacklevel=3)
