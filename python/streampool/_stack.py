"""Where a block was allocated, for the checking mode's list of live blocks."""

import os
import sys
from itertools import islice
from traceback import walk_stack

_PACKAGE = os.path.dirname(__file__) + os.sep


def describe_stack() -> str | None:
    """The innermost frames outside this package, one a line."""
    lines = (
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_PACKAGE)
    )
    return "\n".join(islice(lines, 12)) or None
