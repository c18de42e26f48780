"""The role of each block: from its label, or else from its stack and its place in the step."""

from __future__ import annotations

import enum
import functools
import re

import numpy as np
from numpy.typing import NDArray

from memory.interface.kinds import HOST
from memory.recording.origins import ROLES, Origin, OriginTable, Stack
from memory.recording.owners import Frame, is_python
from memory.report.read.history import History, Indices, Longs, Mask

_IN_TORCH = re.compile(r"(?:.*/)?torch/(.*)", re.DOTALL)
_BACKWARD_CALLS = {
    ("autograd/graph.py", "_engine_run_backward"),
    ("autograd/__init__.py", "backward"),
    ("autograd/__init__.py", "grad"),
}
_MAKES_BUCKETS = ("_ddp_init_helper", "_pre_forward")
_Codes = NDArray[np.int8]


class Phase(enum.IntEnum):
    """What the program was doing when it allocated."""

    NO_FRAMES = 0
    UNKNOWN = 1
    FORWARD = 2
    RECOMPUTATION = 3
    BACKWARD = 4
    OPTIMIZER = 5
    LOADER = 6


_ROLE_OF_PHASE = {
    Phase.FORWARD: "activations",
    Phase.RECOMPUTATION: "activations",
    Phase.BACKWARD: "temporaries",
    Phase.LOADER: "batches",
}


class Phases:
    """Remembers the phase of each stack, since the processes of a job share most of them."""

    def __init__(self) -> None:
        self._known: dict[Stack, Phase] = {}

    def of(self, origin: Origin) -> Phase:
        if (phase := self._known.get(origin.stack)) is None:
            phase = self._known[origin.stack] = phase_of(origin.stack)
        # A label's module is the block's owner, and says nothing of what was running.
        in_module = origin.module and not origin.role
        return Phase.FORWARD if in_module and phase <= Phase.UNKNOWN else phase


def phase_of(stack: Stack) -> Phase:
    marks = [mark for mark in map(_mark, stack.frames) if mark > Phase.UNKNOWN]
    if not marks:
        return Phase.UNKNOWN if any(map(is_python, stack.frames)) else Phase.NO_FRAMES
    if Phase.LOADER in marks:  # a data set's transforms may be modules
        return Phase.LOADER
    if marks[0] == Phase.FORWARD and Phase.BACKWARD in marks:
        return Phase.RECOMPUTATION
    return marks[0]


def calls_module(frame: Frame) -> bool:
    return _mark(frame) == Phase.FORWARD


@functools.lru_cache(1 << 14)
def _mark(frame: Frame) -> Phase:
    found = _IN_TORCH.fullmatch(frame.file.replace("\\", "/"))
    file = found[1] if found else ""
    if (file, frame.function) == ("nn/modules/module.py", "_call_impl"):
        return Phase.FORWARD
    if (file, frame.function) in _BACKWARD_CALLS:
        return Phase.BACKWARD
    if file.startswith("optim/"):
        return Phase.OPTIMIZER
    if file.startswith("utils/data/") or file == "multiprocessing/reductions.py":
        return Phase.LOADER
    return Phase.UNKNOWN


def label(history: History, table: OriginTable, blocks: Longs, labels: Indices) -> None:
    """Gives each of the blocks the role and module of the origin beside it."""
    if not len(blocks):
        return
    pairs = history.origin_of[blocks].astype(np.int64) << 32 | labels
    pairs, pair_of = np.unique(pairs, return_inverse=True)
    numbers = [
        table.number(table.origins[own].labelled(table.origins[other]))
        for own, other in (divmod(pair, 1 << 32) for pair in pairs.tolist())
    ]
    history.origin_of[blocks] = np.array(numbers, np.int32)[pair_of]


def assign(histories: list[History], known: Phases) -> None:
    """For the places of one process. Each gets a list of origins of its own, all with a role."""
    phases = []
    for history in histories:
        _keep_used_origins(history)
        of_origins = np.array([known.of(origin) for origin in history.origins], np.int8)
        if history.place not in HOST:  # there, backward runs on a thread with no Python
            of_origins[of_origins == Phase.NO_FRAMES] = Phase.BACKWARD
        phases.append(of_origins[history.origin_of])
    if all(history.times is not None for history in histories):
        _infer_from_order(histories, phases)
    else:
        for history, own in zip(histories, phases, strict=True):
            _infer_from_order([history], [own])
    for history, own in zip(histories, phases, strict=True):
        _label_last_gradients(history, own)
        _set_roles(history, own)


def _label_last_gradients(history: History, phases: _Codes) -> None:
    """Gradients are labelled when their step ends, which a kill prevents. But a backward pass
    allocates in the same order as the one before it."""
    if history.times is None or not len(history.step_times):
        return
    blocks = np.flatnonzero((phases == Phase.BACKWARD) & (history.born >= 0))
    steps = np.concatenate([[-1], history.step_times])[-2:]
    first, last = np.searchsorted(history.times[history.born[blocks]], steps, side="right")
    count = min(last - first, len(blocks) - last)
    before, now = blocks[first : first + count], blocks[last : last + count]
    alike = (history.sizes[before] == history.sizes[now]) & (history.died[now] == history.events)
    for model, block in zip(before[alike].tolist(), now[alike].tolist(), strict=True):
        known, own = (history.origins[history.origin_of[each]] for each in (model, block))
        if known.role == "gradients" and not own.role:
            history.origin_of[block] = len(history.origins)
            history.origins.append(own.labelled(known))


def _keep_used_origins(history: History) -> None:
    counts = np.bincount(history.origin_of)
    history.origins = [history.origins[number] for number in np.flatnonzero(counts).tolist()]
    history.origin_of = (np.cumsum(counts > 0, dtype=np.int32) - 1)[history.origin_of]


def _infer_from_order(histories: list[History], phases: list[_Codes]) -> None:
    """Moves the loss into the forward phase, and the copies of a batch into the loader's."""
    if not any((own == Phase.FORWARD).any() for own in phases):
        return
    recorded = [history.born >= 0 for history in histories]
    times = [
        history.born[mask] if history.times is None else history.times[history.born[mask]]
        for history, mask in zip(histories, recorded, strict=True)
    ]
    steps = histories[0].step_times[: 0 if histories[0].times is None else None]
    order = np.argsort(np.concatenate([*times, steps]), kind="stable")
    del times
    parts = [own[mask] for own, mask in zip(phases, recorded, strict=True)]
    merged = np.concatenate([*parts, np.full(len(steps), Phase.OPTIMIZER, np.int8)])[order]
    merged[merged == Phase.RECOMPUTATION] = Phase.BACKWARD
    unknown, marked = merged == Phase.UNKNOWN, merged > Phase.UNKNOWN

    def between(before: Phase, after: Phase) -> Mask:
        found = np.empty(len(merged), np.bool_)
        following = _latest(merged[::-1], (marked & (merged != before))[::-1])[::-1]
        found[order] = unknown & (_latest(merged, marked) == before) & (following == after)
        return found

    loss, copies = between(Phase.FORWARD, Phase.BACKWARD), between(Phase.LOADER, Phase.FORWARD)
    first = 0
    for history, own, part, mask in zip(histories, phases, parts, recorded, strict=True):
        part[loss[first : first + len(part)]] = Phase.FORWARD
        if history.place not in HOST:
            part[copies[first : first + len(part)]] = Phase.LOADER
        own[mask] = part
        first += len(part)


def _latest(phases: _Codes, marked: Mask) -> _Codes:
    """At each position, the phase of the last marked one so far."""
    marks = np.concatenate([np.zeros(1, np.int8), phases[marked]])
    return marks[np.cumsum(marked, dtype=np.int32)]


def _role_by_stack(stack: Stack) -> str:
    """For what gets no label: DDP's buckets, and the state of a first step that was cut short."""
    inner = stack.frames[:2]
    if any(f.function == "_init_group" and _mark(f) == Phase.OPTIMIZER for f in inner):
        return "optimizer"
    is_ddp = inner and inner[0].file.endswith("torch/nn/parallel/distributed.py")
    return "gradients" if is_ddp and inner[0].function in _MAKES_BUCKETS else ""


def _set_roles(history: History, phases: _Codes) -> None:
    roles = np.array([ROLES.index(_ROLE_OF_PHASE.get(each, "other")) for each in Phase], np.int8)
    keys = history.origin_of * np.int32(len(ROLES)) + roles[phases]
    numbers = np.zeros(len(history.origins) * len(ROLES), np.int32)
    numbers[keys] = 1
    distinct: dict[Origin, int] = {}
    for key in np.flatnonzero(numbers).tolist():
        stack, tags, module, role = history.origins[key // len(ROLES)]
        role = role or _role_by_stack(stack) or ROLES[key % len(ROLES)]
        origin = Origin(stack, tags, module, role)
        numbers[key] = distinct.setdefault(origin, len(distinct))
    history.origins, history.origin_of = list(distinct), numbers[keys]
