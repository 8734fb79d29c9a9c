"""The default pools, as the plug-ins for CuPy, Numba and RMM use them."""

from ._native import Device, Pool


class DevicePools(dict[int, Pool]):
    """A back end's pools of device memory by ordinal, each found at its first use."""

    def __init__(self, backend: str) -> None:
        self.backend = backend

    def __missing__(self, ordinal: int) -> Pool:
        pool = self[ordinal] = Device(self.backend, ordinal).default_pool()
        return pool
