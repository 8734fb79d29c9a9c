"""The exceptions that the package raises."""


class Error(Exception):
    """The base of all of streampool's errors."""


class TooLateError(Error, RuntimeError):
    """A library has already begun to use an allocator of its own."""
