"""Making the simulated accelerator fail."""

from typing import Any, Protocol

import memory


class Injection(Protocol):
    @property
    def fired(self) -> int:
        """How many calls have failed so far."""


def inject_failure(
    call: str, *, after: int = 0, times: int = 1, error: BaseException | None = None
) -> memory.Scope[Injection]:
    """Fail a call of the `sim` back end inside a block: `with inject_failure("allocate"): ...`.

    It lets `after` calls pass, and then fails `times` of them. The calls are allocate, free, copy,
    pin, unpin, info, usage, new_stream, record_event, wait_event, query and synchronize. The
    error is a MemoryError for allocate, and otherwise a BackendError.
    """

    def inject(undo: memory.Undo) -> Injection:
        backend: Any = memory.get_backend("sim")
        injection: Injection = backend.inject(undo, call, after, times, error)
        return injection

    return memory.Scope(inject)
