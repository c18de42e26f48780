"""Putting Buffers to sleep and waking them: all of those that are given, or none."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import attrs

from memory._forks import no_fork
from memory._native.handles import Allocation
from memory._native.operands import Operand, operand
from memory._native.signals import Undo
from memory._native.tags import parking
from memory.allocators.arena import Arena
from memory.allocators.facade import Facade
from memory.backends import pending
from memory.backends.ordering import order_behind
from memory.interface.backend import AddressRange
from memory.interface.place import Place
from memory.interface.signals import Scope, restarted
from memory.interface.streams import Stream
from memory.interface.threads import ProcessLock, open_tags, with_value
from memory.services.buffer_pages import BufferPages, Runs
from memory.services.copying import Copies


@attrs.define
class _Asleep:
    capacity: int
    runs: Runs  # what it has to commit again
    parked: Allocation | None = attrs.field(default=None, eq=False)  # their bytes, end to end


class Sleeper(BufferPages):
    def __init__(
        self, facade: Facade, copies: Copies, arena: Arena, addresses: AddressRange, nbytes: int
    ) -> None:
        super().__init__(facade, arena, addresses, nbytes)
        self.copies = copies
        self._lock = (
            ProcessLock()
        )  # held for a whole sleep or wake, which any thread may ask by tag
        self._asleep: _Asleep | None = None

    def _plan(self) -> _Asleep:
        lease = self.lease
        capacity = lease.nbytes if lease.sparse else self.bytes_in_use()
        return _Asleep(capacity, self.runs(capacity))

    def _park_on(self, place: Place, nbytes: int) -> Allocation:
        with parking():
            return self.facade.alloc(place, nbytes, None)

    def _ends(self, state: _Asleep) -> list[tuple[Operand, Operand]]:
        """For each run, its own bytes and the parked ones."""
        if state.parked is None:
            return []
        ends, at, block = [], 0, self.block()
        for offset, nbytes in state.runs:
            own, parked = block.view(offset, nbytes), state.parked.view(at, nbytes)
            ends.append((operand(own, "the Buffer"), operand(parked, "its parked copy")))
            at += nbytes
        return ends

    def _own(self, stream: Stream | None) -> Stream | None:
        """A stream of another device cannot do its copies."""
        return stream if stream is not None and stream.place is self.arena.place else None

    def _come_after_its_work(self, stream: Stream | None) -> None:
        for each in self.streams():
            if stream is None:
                each.synchronize()
            else:
                order_behind(stream, each, None, blocks=False)
        for each in self.unseen_streams():
            if stream is not None:
                order_behind(stream, each, None, blocks=False)
            elif each.can_wait():
                each.record_event().synchronize()


def _alone_with(sleepers: Sequence[Sleeper]) -> Scope[None]:
    def lock(undo: Undo) -> None:
        undo.enter(no_fork())
        for each in sorted(sleepers, key=id):
            undo.enter(each._lock())

    return Scope(lock)


def sleep(sleepers: Sequence[Sleeper], to: Place | None, stream: Stream | None) -> None:
    """With no place to park on, the contents are dropped."""
    with _alone_with(sleepers):
        _sleep(sleepers, to, stream)


def wake(sleepers: Sequence[Sleeper], stream: Stream | None) -> None:
    with _alone_with(sleepers):
        _wake(sleepers, stream)


def _sleep(sleepers: Sequence[Sleeper], to: Place | None, stream: Stream | None) -> None:
    for each in sleepers:
        each.refuse_capture("put a Buffer to sleep")
    states = _find_parking(sleepers, to)
    try:
        for each, state in states.items():
            each._come_after_its_work(each._own(stream))
            ends = each._ends(state)
            # First, or another thread's write could come after the copy.
            each.lease.set_asleep(True)
            for own, parked in ends:
                # Not through the slot: to autograd, bytes that come back were not written.
                each.copies.route(parked, own, each._own(stream))
        _fall_asleep(states, sleepers if to is None else ())
    except BaseException:
        _stay_awake(states)
        raise
    for place in {each.arena.place for each in states if stream is None}:
        pending.drain(place, math.inf)


def _find_parking(sleepers: Sequence[Sleeper], to: Place | None) -> dict[Sleeper, _Asleep]:
    """A reclaimer that makes room for one may change another, so it looks until nothing moves."""
    states: dict[Sleeper, _Asleep] = {}
    while True:
        plans = {each: each._plan() for each in sleepers if not each.lease.asleep}
        states = {each: state for each, state in states.items() if state == plans.get(each)}
        if to is None or len(states) == len(plans):
            return plans | states
        for each, plan in plans.items():
            if each not in states:
                nbytes = sum(nbytes for _, nbytes in plan.runs)
                plan.parked = with_value(open_tags, each.tags, each._park_on, to, nbytes)
                states[each] = plan


@restarted
def _stay_awake(sleepers: Iterable[Sleeper]) -> None:
    for each in sleepers:
        if each._asleep is None:  # or else an interrupt came as they fell asleep
            each.lease.set_asleep(False)


@restarted
def _fall_asleep(states: dict[Sleeper, _Asleep], emptied: Sequence[Sleeper]) -> None:
    for each, state in states.items():
        each._asleep = state
        each.lease.set_asleep(True)
        each.set_capacity(state.capacity)
    for each in emptied:
        if each._asleep is not None:
            each._asleep.parked = None
            each.block()._note_overwritten()
    for each in states:
        each.decommit_from(0)


def _wake(sleepers: Sequence[Sleeper], stream: Stream | None) -> None:
    states = {each: each._asleep for each in sleepers if each._asleep is not None}
    try:
        for each, state in states.items():
            each.take(state.runs)
        for each, state in states.items():
            each.lease.set_asleep(False)
            for own, parked in each._ends(state):
                each.copies.route(own, parked, each._own(stream))
        _forget_parked(states)
    except BaseException:
        _fall_asleep({each: states[each] for each in states if each._asleep is not None}, ())
        raise


@restarted
def _forget_parked(sleepers: Iterable[Sleeper]) -> None:
    for each in sleepers:
        each._asleep = None
