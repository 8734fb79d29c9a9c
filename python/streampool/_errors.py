"""The exceptions that the package raises, and its warning."""


class Error(Exception):
    """The base of all of streampool's errors. The pool stays usable after each."""


class OutOfMemoryError(Error, MemoryError):
    """The request does not fit the limit or the device. The message says what to try."""


class MisuseError(Error, ValueError):
    """The arguments break the call's rules. Nothing was changed."""


class SettingError(Error, ValueError):
    """A setting is unknown, or has a value that cannot be used."""


class DriverError(Error):
    """A driver call failed."""


class ShareError(Error):
    """A handle could not be made, read or opened."""


class UnavailableError(Error):
    """The back end has no driver or no such device on this machine."""


class UnsupportedError(Error):
    """The back end cannot do what was asked."""


class ForkedError(Error):
    """This process was forked after the back end had started."""


class TooLateError(Error, RuntimeError):
    """A library has already begun to use another allocator."""


class AdapterSpecificError(Error):
    """A hint would have been ignored, and ``strict`` is set. Nothing was changed."""


class AdapterSpecificWarning(UserWarning):
    """A hint had no effect. The message says what to do instead."""
