"""A key and value cache for PyTorch that grows in place, where `torch.cat` would copy it."""

import math

import streampool
import torch

# The buffer has whole pages anyway, so the tensor that shows it is remade once for each.
PAGE = 2 << 20


class GrowingCache:
    """Up to `most` tokens of one `shape`, which hold memory only for those that are there."""

    def __init__(self, most: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        device = streampool.Device("cuda", torch.cuda.current_device())
        queue = device.wrap_queue(torch.cuda.current_stream())
        self._token_bytes = math.prod(shape) * dtype.itemsize
        self._most, self._length = most, 0
        self._buffer = device.default_pool().alloc_growable(queue, most * self._token_bytes)
        self._room = torch.empty((0, *shape), dtype=dtype, device="cuda")
        # The next is last. Making them together costs less than indexing at each token.
        self._free_rows: list[torch.Tensor] = []

    def append(self, token: torch.Tensor) -> None:
        if not self._free_rows:
            self._grow()
        self._free_rows.pop().copy_(token)
        self._length += 1

    def _grow(self) -> None:
        pages = math.ceil((self._length + 1) * self._token_bytes / PAGE)
        tokens = min(pages * PAGE // self._token_bytes, self._most)
        self._buffer.resize(tokens * self._token_bytes)
        room = torch.from_dlpack(self._buffer).view(self._room.dtype)
        self._room = room.view(tokens, *self._room.shape[1:])
        self._free_rows = list(reversed(self._room[self._length :].unbind()))

    @property
    def tokens(self) -> torch.Tensor:
        return self._room[: self._length]


if __name__ == "__main__":
    streampool.install()
    keys = GrowingCache(1_000_000, (64, 128), torch.float16)
    for position in range(2000):
        keys.append(torch.full((64, 128), position, dtype=torch.float16, device="cuda"))
    assert keys.tokens[:, 0, 0].tolist() == list(range(2000))
    print(keys.tokens.shape, streampool.Device("cuda").default_pool().stats().used, "bytes")
