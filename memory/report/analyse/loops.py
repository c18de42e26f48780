"""Without optimizer steps, a model's construction or a single pass could be taken for a loop."""

from __future__ import annotations

import numpy as np

from memory.recording.origins import Origin
from memory.recording.owners import Frame
from memory.report.read import roles
from memory.report.read.history import History, Indices, Longs

_FEWEST_REPEATS, _MANY = 3, 32
_LEAST_AT_THE_END = 0.075  # the share of a pile that must come from the last quarter of the run


def is_loop(history: History, blocks: Indices, is_replaced: bool, slicings: list[Longs]) -> bool:
    """The pile must keep growing at the end by every slicing, not only by the one that found it."""
    used, counts = np.unique(history.origin_of[blocks], return_counts=True)
    origins = [history.origins[number] for number in used.tolist()]
    call = _outermost_call(origins[int(counts.argmax())])
    born = history.born[blocks]
    if any((born > each[len(each) * 3 // 4]).mean() < _LEAST_AT_THE_END for each in slicings):
        return False
    if is_replaced:
        return not call  # there it is a decoder's cache
    return bool(
        len(blocks) >= _FEWEST_REPEATS * len({(each.stack, each.module) for each in origins})
        and 2 * counts[list(map(_builds_a_model, origins))].sum() < len(blocks)
        and 2 * _replacing(history, blocks) < len(blocks)
        and not (call and _is_one_pass(history, born, call))
    )


def ran_in_one_pass(history: History, line: str) -> bool:
    """Whether this line of the user's kept many blocks, all within one call of a model."""
    if len(history.step_times) or history.folded:
        return False
    is_own = np.array([each.line == line for each in history.origins], np.bool_)
    blocks = np.flatnonzero(is_own[history.origin_of] & (history.born >= 0))
    if np.count_nonzero(history.died[blocks] > history.born[blocks].max(initial=0)) < _MANY:
        return False
    call = _outermost_call(history.origins[history.origin_of[blocks[-1]]])
    return bool(call) and _is_one_pass(history, history.born[blocks], call)


def _outermost_call(origin: Origin) -> tuple[Frame, ...]:
    """The frames from the outermost call of a module outwards, if there is one."""
    depths = [depth for depth, frame in enumerate(origin.frames) if roles.calls_module(frame)]
    return origin.frames[depths[-1] :] if depths else ()


def _is_one_pass(history: History, born: Indices, call: tuple[Frame, ...]) -> bool:
    """Between two passes something is allocated outside the model, or a pass's start repeats."""
    is_inside = np.array([each.frames[-len(call) :] == call for each in history.origins])
    inside = is_inside[history.origin_of] & (history.born >= 0)
    between = ~inside & (history.born > born.min()) & (history.born < born.max())
    if np.count_nonzero(between) >= _FEWEST_REPEATS:
        return False
    numbers = history.origin_of[inside]
    first = history.origins[numbers[0]]
    is_first = np.array(
        [(o.stack, o.module) == (first.stack, first.module) for o in history.origins]
    )
    if np.count_nonzero(is_first[numbers]) < _FEWEST_REPEATS:
        return True
    # With no names for the layers, those of a plain stack look like repeats.
    origins = (history.origins[number] for number in np.unique(numbers).tolist())
    return not first.module and len({each.frames[: -len(call)][-1:] for each in origins}) == 1


def _replacing(history: History, blocks: Indices) -> int:
    """How many took the place of an older block of their size, as a step's new state does."""
    first, second, last = np.sort(history.born[blocks])[[0, 1, -1]]
    gone = np.sort(
        history.sizes[(history.born < first) & (history.died > second) & (history.died <= last)]
    )
    sizes, counts = np.unique(history.sizes[blocks], return_counts=True)
    alike = np.searchsorted(gone, sizes, side="right") - np.searchsorted(gone, sizes)
    return int(np.minimum(alike, counts).sum())


def _builds_a_model(origin: Origin) -> bool:
    return (
        origin.role in ("parameters", "gradients", "optimizer")
        or roles.phase_of(origin.stack) == roles.Phase.BACKWARD
        or any(
            "torch/nn/" in frame.file and frame.function in ("__init__", "_apply")
            for frame in origin.frames
        )
    )
