"""A callback for Lightning, which saves and stops before the job's memory ends."""

from __future__ import annotations

import importlib
import logging
import os
import tempfile
from typing import TYPE_CHECKING, Any

import memory
from memory._native.signals import Ignoring
from memory.ext import stopping
from memory.ext.lightning_bookmark import Bookmark
from memory.interface.sizes import Size

__all__ = ["SaveBeforeLimit"]

_log = logging.getLogger(__name__)


def _callback_classes() -> list[type]:
    """Lightning comes under two names, and each one's Trainer knows only its own `Callback`."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with Ignoring(ImportError):
            found.append(importlib.import_module(package).Callback)
    if not found:
        raise ModuleNotFoundError(
            f"{__name__} needs the package lightning or pytorch-lightning", name="lightning"
        )
    return found


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:

    class Callback(*_callback_classes()):
        pass


class SaveBeforeLimit(Callback):
    """Saves a checkpoint and stops, on all ranks, while a growing job still has room to.

    `Trainer(callbacks=[SaveBeforeLimit()])`. It also stops once the job is past its soft limit.
    The file goes to `dirpath`, or else beside the Trainer's other checkpoints. `reserve` is the
    host memory that writing it takes, in place of the estimate. Afterwards `stopped` says whether
    it stepped in, `reason` why, and `checkpoint` is the file to pass as `ckpt_path`.

    The Trainer that resumes needs it too, to restore the place in the data and the random state.
    """

    def __init__(
        self, dirpath: str | os.PathLike[str] | None = None, *, reserve: Size | None = None
    ) -> None:
        self.reason: str | None = None
        self.checkpoint: str | None = None
        self._dirpath = None if dirpath is None else os.fspath(dirpath)
        self._reserve = stopping.parse_reserve(reserve)
        self._lookout: stopping.Lookout | None = None
        self._bookmark = Bookmark()
        self._folder = ""
        self._copies = 1  # of the checkpoint, that are in memory while it is written
        self._last_step = 0

    @property
    def stopped(self) -> bool:
        return self.reason is not None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.reason = self.checkpoint = None
        usual = getattr(trainer.checkpoint_callback, "dirpath", None)
        self._folder = os.fspath(self._dirpath or usual or trainer.default_root_dir)
        # Lightning builds the whole file in a buffer, and writes it by way of a temporary one.
        folders = (tempfile.gettempdir(), self._folder)
        self._copies = 1 + sum(map(stopping.is_in_memory, folders))
        device = trainer.strategy.root_device
        self._lookout = stopping.Lookout(device, trainer.num_devices, self._reserve)
        self._bookmark.start_fit(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.global_step
        self._bookmark.start_training(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bookmark.start_epoch(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._bookmark.count_batch()
        has_stepped, self._last_step = trainer.global_step != self._last_step, trainer.global_step
        if self._lookout is None or not has_stepped or _is_finished(trainer):
            return
        self.reason = self._lookout.reason_to_stop(lambda: self._checkpoint_need(trainer))
        if not self.stopped:
            return
        # The hooks after this one belong to the step too, and may keep an average of the weights.
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        for later in callbacks[callbacks.index(self) + 1 :]:
            later.on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        pl_module.on_train_batch_end(outputs, batch, batch_idx)
        self._save(trainer)
        trainer.should_stop = True
        # By `should_stop` alone, Lightning would validate first, or train on until `min_epochs`.
        raise StopIteration

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.stopped:
            # The epoch has not ended, and its other hooks may need the metrics of a validation.
            raise StopIteration
        self._bookmark.end_epoch()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._lookout is not None:
            self._lookout.close()
            self._lookout = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._bookmark.write(checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            self._bookmark.read(trainer, checkpoint)

    def _save(self, trainer: Trainer) -> None:
        path = os.path.join(self._folder, f"before-limit-step={trainer.global_step}.ckpt")
        self._bookmark.place(trainer)
        memory.release()
        trainer.save_checkpoint(path, weights_only=False)
        self.checkpoint = path
        if trainer.is_global_zero:
            _log.warning(
                "Stopped after step %d, since %s. Resume from %s",
                trainer.global_step,
                self.reason,
                path,
            )

    def _checkpoint_need(self, trainer: Trainer) -> int:
        """`torch.save` copies a device's tensors to the host one at a time."""
        tensors = stopping.weights(trainer.lightning_module)
        tensors += stopping.optimizer_state(trainer.optimizers)
        copied = max(stopping.sizes(tensors, off_host=True), default=0)
        return self._copies * sum(stopping.sizes(tensors)) + copied


def _is_finished(trainer: Trainer) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return 0 <= trainer.max_steps <= trainer.global_step or (
        is_last_epoch and trainer.is_last_batch
    )
