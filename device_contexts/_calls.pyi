from collections.abc import Callable, Sequence
from typing import Any

import torch

import memory

class ContextBase:
    def __init__(
        self,
        place: memory.Place,
        block_stream: memory.Stream | None,
        read_stream: Callable[[], memory.Stream],
    ) -> None: ...
    def empty(
        self, shape: int | Sequence[int], dtype: torch.dtype | None = None
    ) -> torch.Tensor: ...
    def current_stream(self) -> memory.Stream: ...

class Dispatcher:
    @property
    def _known(self) -> dict[object, Callable[..., Any]]: ...
    @property
    def _memory_types(self) -> set[type]: ...
    def _forget(self) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
