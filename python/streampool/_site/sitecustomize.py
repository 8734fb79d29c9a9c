"""Installs streampool in each interpreter under ``streampool run``, which puts this on the path."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        # A child may be the Python of another environment.
        if find_spec("streampool") is not None:
            import_module("streampool").install()
    finally:
        # The import system hands `site` whichever module has this name when we are done.
        ours = sys.modules.pop(__name__)
        if find_spec(__name__) is None:
            sys.modules[__name__] = ours
        else:
            import_module(__name__)


_start()
