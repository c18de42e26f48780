"""A tensor of shape (batch, heads, tokens, width) that grows by tokens, in place."""

from __future__ import annotations

import math
import mmap
import weakref

import torch

import memory
from memory import _torch_private

_LEAST_CAPACITY = 1024  # tokens. Addresses cost nothing, and moving to more of them costs a copy.


class TokenRows:
    """What it has handed out never changes. Where that would take a write, a new one is made.

    On the host each head has a row of its own, which attention reads fastest. A device's pages are
    too large for that, so there the tokens come first, and all is one row.
    """

    def __init__(
        self, like: torch.Tensor, tokens: int, place: memory.Place, tag: str | None
    ) -> None:
        batch, heads, _, width = like.shape
        self._dims, self._dtype = (batch, heads, width), like.dtype
        self._token_shape = batch, heads, 1, width
        self._rows = batch * heads if place.is_host else 1
        self._token_bytes = batch * heads * width * like.element_size() // self._rows  # in a row
        self._ready = self._end = 0  # the tokens that have pages, and those that were written
        self._capacity = max(4 * tokens, _LEAST_CAPACITY)
        try:
            self._buffer = self._paged_buffer(place, tag)
            self._page_size = self._buffer.page_size
        except memory.UnsupportedError:  # it then moves each time that it has grown by a twentieth
            self._rows, self._token_bytes = 1, self._token_bytes * self._rows
            self._capacity, self._page_size = tokens + tokens // 20, 1
            self._buffer = memory.Buffer(place, self._capacity * self._token_bytes, tag=tag)
        self._make_ready(tokens)

    def _paged_buffer(self, place: memory.Place, tag: str | None) -> memory.Buffer:
        if self._rows == 1:
            return memory.Buffer(place, tag=tag, max_nbytes=self._capacity * self._token_bytes)
        step = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, self._token_bytes)
        self._capacity += -self._capacity % step  # so that rows are whole pages
        nbytes = self._rows * self._capacity * self._token_bytes
        return memory.Buffer(place, nbytes, tag=tag, sparse=True)

    def _row_bytes_for(self, tokens: int) -> int:
        """A fiftieth ahead, so that most steps make no call."""
        wanted = self._ready if tokens <= self._ready else tokens + tokens // 50
        nbytes = min(wanted, self._capacity) * self._token_bytes
        return nbytes + -nbytes % self._page_size

    def _make_ready(self, tokens: int) -> None:
        if tokens <= self._ready:
            return
        (batch, heads, width), size = self._dims, self._token_bytes
        end = min(self._row_bytes_for(tokens), self._capacity * size)
        if self._rows == 1:
            self._buffer.resize(end)
            flat = self._buffer.tensor(self._dtype, (end // size, batch, heads, width))
            self._whole = flat.permute(1, 2, 0, 3).detach()
        else:
            for row in range(self._rows):
                self._buffer.commit(row * self._capacity * size, end)
            if not self._ready:
                self._whole = self._buffer.tensor(
                    self._dtype, (batch, heads, self._capacity, width)
                )
        self._ready = end // size

    def _start_of(self, held: torch.Tensor) -> int | None:
        """None unless it is a run of this one's tokens."""
        whole = self._whole
        start, rest = divmod(held.data_ptr() - whole.data_ptr(), whole.stride(2) * whole.itemsize)
        is_inside = not rest and 0 <= start <= self._end - held.shape[2]
        return start if is_inside and held.stride() == whole.stride() else None

    def extend(self, held: torch.Tensor, new: torch.Tensor) -> torch.Tensor | None:
        """`held` and then `new`, on its own bytes. None if that needs another TokenRows.

        `held` is what it gave last, or what has been made of that: fewer tokens, or other rows.
        """
        batch, heads, length, width = held.shape
        if (batch, heads, width) != self._dims or held.dtype is not self._dtype:
            return None
        if held.device != self._whole.device:
            return None
        found, tokens = self._start_of(held), length + new.shape[2]
        start = found or 0
        needed = tokens * self._token_bytes
        is_wasteful = self._row_bytes_for(start + tokens) > needed + needed // 20 + self._page_size
        if is_wasteful or start + tokens > self._capacity:
            return None
        overwrites = self._end > (0 if found is None else start + length)
        if overwrites and _torch_private.storage_uses(self._whole) > 1 + (found is not None):
            return None
        self._make_ready(start + tokens)
        if found is None:
            self._whole.narrow(2, 0, length).copy_(held)
        self._whole.narrow(2, start + length, tokens - length).copy_(new)
        return self._give(start, tokens)

    def takes_next(self, held: torch.Tensor | None, new: torch.Tensor) -> bool:
        """The usual step: one more token behind what it gave last, on a page that it has."""
        return (
            held is not None
            and held is self._last()
            and self._end < self._ready
            and type(new) is torch.Tensor
            and new.shape == self._token_shape
            and new.dtype is self._dtype
        )

    def append(self, new: torch.Tensor) -> torch.Tensor:
        """After `takes_next`."""
        self._whole.narrow(2, self._end, 1).copy_(new)
        return self._give(self._start, self._end + 1 - self._start)

    def _give(self, start: int, tokens: int) -> torch.Tensor:
        self._start, self._end = start, start + tokens
        self._last = weakref.ref(given := self._whole.narrow(2, start, tokens))
        return given
