"""Resuming a Lightning run exactly, from the middle of an epoch.

Lightning restores its counters, but starts a plain DataLoader afresh and keeps no random state. So
each rank notes the state from which its epoch was shuffled, and how many batches it has taken.
Every private name of Lightning's that we use is in this file.
"""

from __future__ import annotations

import operator
import random
import sys
import warnings
from typing import TYPE_CHECKING, Any

import numpy
import torch

from memory._native.signals import Ignoring
from memory.ext.stopping import gather

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

KEY = "device_memory_bookmarks"
_PRIVATE = (
    "fit_loop._restarting",
    "fit_loop._data_fetcher.batches",  # which the fetcher of a `dataloader_iter` step lacks
    "fit_loop._data_fetcher.done",
    "fit_loop._data_fetcher.fetched",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.val_loop._restart_stage",
)

_State = dict[str, Any]  # of tensors and plain values, so that `weights_only=True` loads it


class Bookmark:
    """One rank's place in the data."""

    def __init__(self) -> None:
        # A run's first iterator is made before training starts, from this state. None afterwards.
        self._at_fit_start: _State | None = None
        self._at_epoch_start: _State | None = None
        self._taken = 0
        self._to_write: list[_State] | None = None
        self._to_resume: _State | None = None

    def start_fit(self, trainer: Trainer) -> None:
        if self._to_resume and self._to_resume["at_fit_start"]:
            _set_random_state(trainer, self._to_resume["at_fit_start"])
        self._at_fit_start = _random_state(trainer)

    def start_training(self, trainer: Trainer) -> None:
        if trainer.current_epoch > 0 and trainer.ckpt_path is None:  # a second `fit`
            self._at_fit_start = None
        self.start_epoch(trainer)  # a run that resumes inside an epoch gets no such call
        saved, self._to_resume = self._to_resume, None
        if saved:
            self._resume(trainer, saved)

    def start_epoch(self, trainer: Trainer) -> None:
        self._at_epoch_start = _random_state(trainer)
        self._taken = 0

    def count_batch(self) -> None:
        self._taken += 1

    def end_epoch(self) -> None:
        self._at_fit_start = None

    def place(self, trainer: Trainer) -> None:
        """Notes where the run is, for the next checkpoint. Every rank must call it."""
        if trainer.is_last_batch:
            with Ignoring(AttributeError):  # gives the epoch's metrics, which its end may monitor
                trainer._logger_connector.epoch_end_reached()
        metrics = trainer.callback_metrics.items()
        self._to_write = gather(
            {
                "at_fit_start": self._at_fit_start,
                "at_epoch_start": self._at_epoch_start,
                "taken": self._taken,
                "now": _random_state(trainer),
                "metrics": {name: torch.as_tensor(value).detach().cpu() for name, value in metrics},
            }
        )

    def write(self, checkpoint: dict[str, Any]) -> None:
        if self._to_write is not None:
            checkpoint[KEY], self._to_write = self._to_write, None

    def read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if KEY not in checkpoint:
            return
        if len(checkpoint[KEY]) != trainer.world_size:
            _warn(
                f"it was saved by {len(checkpoint[KEY])} ranks, and there are {trainer.world_size}"
            )
            return
        try:
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            # Otherwise Lightning skips a validation that is due, and the end of the epoch.
            for counts in (progress["total"], progress["current"]):
                counts["completed"] = counts["processed"]
        except KeyError as error:
            _warn(f"its loops have no {error}")
            return
        self._to_resume = checkpoint[KEY][trainer.global_rank]

    def _resume(self, trainer: Trainer, saved: _State) -> None:
        try:
            operator.attrgetter(*_PRIVATE)(trainer)
            validation = sys.modules[type(trainer.fit_loop.epoch_loop.val_loop).__module__]
            in_validation = validation.RestartStage.RESTARTED_MID_EVALUATION
        except AttributeError as error:
            _warn(f"Lightning's loop is not as expected: {error}")
            return
        self._at_fit_start = saved["at_fit_start"]
        self._at_epoch_start = saved["at_epoch_start"]
        self._taken = saved["taken"]
        fit_loop: Any = trainer.fit_loop
        epoch_loop, fetcher = fit_loop.epoch_loop, fit_loop._data_fetcher
        if not any(hasattr(each, "load_state_dict") for each in _loaders(trainer)):
            self._fast_forward(trainer, fetcher, epoch_loop.batch_progress.current.ready)
        if trainer.is_last_batch:
            fetcher.done = True
        _set_random_state(trainer, saved["now"])
        trainer.callback_metrics.update(saved["metrics"])

        # What follows a batch was left undone when the run stopped.
        fit_loop._restarting = False  # or the end of this epoch skips its plateau schedulers
        if epoch_loop._should_check_val_fx(fetcher):
            epoch_loop.val_loop.restarting = False  # from its first batch
            epoch_loop.val_loop._restart_stage = in_validation
        else:
            epoch_loop.on_advance_end(fetcher)

    def _fast_forward(self, trainer: Trainer, fetcher: Any, counted: int) -> None:
        """`counted` is Lightning's count, which is more than ours after a resume of its own."""
        assert self._at_epoch_start is not None
        for sampler in _samplers(trainer):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(trainer.current_epoch)
        _set_random_state(trainer, self._at_epoch_start)
        if self._at_fit_start is None:
            iter(fetcher)
        fetcher.fetched += counted - self._taken
        for _ in range(self._taken):
            if next(fetcher, None) is None:
                _warn(f"the data has fewer than the {self._taken} batches that were taken")
                break
        fetcher.fetched -= counted  # which Lightning adds itself


def _warn(why: str) -> None:
    warnings.warn(
        f"training will not resume exactly from this checkpoint: {why}",
        RuntimeWarning,
        stacklevel=1,
    )


def _loaders(trainer: Trainer) -> list[Any]:
    def flatten(loaders: Any) -> list[Any]:
        if isinstance(loaders, dict):
            loaders = list(loaders.values())
        if not isinstance(loaders, list | tuple):
            return [loaders]
        return [loader for each in loaders for loader in flatten(each)]

    return flatten(trainer.train_dataloader)


def _samplers(trainer: Trainer) -> list[Any]:
    owners = _loaders(trainer)
    owners += [getattr(each, "batch_sampler", None) for each in owners]
    return [each.sampler for each in owners if hasattr(each, "sampler")]


def _generators(trainer: Trainer) -> list[torch.Generator]:
    found = [getattr(each, "generator", None) for each in _loaders(trainer) + _samplers(trainer)]
    return [each for each in found if isinstance(each, torch.Generator)]


def _random_state(trainer: Trainer) -> _State:
    legacy: Any = numpy.random.get_state(legacy=False)
    legacy["state"] = {name: numpy.asarray(part).tolist() for name, part in legacy["state"].items()}
    state = {
        "python": random.getstate(),
        "numpy": legacy,
        "torch": torch.get_rng_state(),
        "loaders": [each.get_state() for each in _generators(trainer)],
    }
    device = trainer.strategy.root_device
    with Ignoring(AttributeError, RuntimeError):  # the CPU's module has no state of its own
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(trainer: Trainer, state: _State) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for generator, saved in zip(_generators(trainer), state["loaders"], strict=False):
        generator.set_state(saved)
    device = trainer.strategy.root_device
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
