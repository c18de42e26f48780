"""From a tensor to the events that label its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from memory import _torch_private
from memory._native import record as native
from memory._native.ledger import Ledger

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class TensorLabels:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._labels: dict[tuple[str, str], native.Label] = {}
        # The parameters that lie in no block of ours: their size and label, by address.
        self._outside: dict[int, tuple[int, native.Label]] = {}
        self._unlisted: set[int] = set()

    def put(self, role: str, module: str, tensor: Any) -> None:
        """Anything that is no tensor with memory of its own is skipped."""
        if type(tensor) not in _PLAIN:
            if not isinstance(tensor, torch.Tensor):
                return
            if (inner := _torch_private.wrapped_tensors(tensor)) is not None:
                for each in inner:
                    self.put(role, module, each)
                return
        if not (address := _torch_private.data_address(tensor)):
            return
        label = self._labels.get((role, module))
        if label is None:
            label = self._labels[role, module] = native.Label(self._ledger, role, module)
        offset = tensor.storage_offset()
        start = address - offset * tensor.element_size() if offset else address
        if role == "parameters" and tensor.is_cpu and not native.is_in_block(start):
            self._put_outside(address, tensor.nbytes, label)
        else:
            label.put_on_block(start)

    def _put_outside(self, address: int, nbytes: int, label: native.Label) -> None:
        """Tensor by tensor, since all the weights of a mapped file may share one storage."""
        self._unlisted.discard(address)
        if self._outside.get(address) != (nbytes, label):
            self._outside[address] = nbytes, label
            label.put_outside(address, nbytes, True)

    @contextlib.contextmanager
    def listing_all_parameters(self) -> Iterator[None]:
        """Those outside our blocks that are not put inside it are gone."""
        self._unlisted = set(self._outside)
        yield
        for address in self._unlisted.copy():
            if (known := self._outside.pop(address, None)) is not None:
                known[1].put_outside(address, known[0], False)
