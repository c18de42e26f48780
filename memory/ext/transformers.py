"""For transformers: a cache for `generate()`, and a callback that has `Trainer` save in time."""

import logging
import os
import warnings
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

import memory
from memory.ext import stopping
from memory.ext.buffer_cache import BufferCache
from memory.interface.sizes import Size

__all__ = ["BufferCache", "SaveBeforeLimit"]

_log = logging.getLogger(__name__)


class SaveBeforeLimit(TrainerCallback):
    """Saves a checkpoint and stops, on all ranks, while a growing job still has room to.

    `Trainer(..., callbacks=[SaveBeforeLimit()])`. It also stops once the job is past its soft
    limit. `reserve` is the host memory that writing a checkpoint takes, in place of the estimate.
    Afterwards `stopped` says whether it stepped in, `reason` why, and `checkpoint` is the folder
    to pass as `resume_from_checkpoint`.
    """

    def __init__(self, *, reserve: Size | None = None) -> None:
        self.reason: str | None = None
        self.checkpoint: str | None = None
        self._reserve = stopping.parse_reserve(reserve)
        self._lookout: stopping.Lookout | None = None
        self._is_output_in_memory = False
        self._best: str | None = None

    @property
    def stopped(self) -> bool:
        return self.reason is not None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.reason = self.checkpoint = self._best = None
        if args.save_only_model:
            warnings.warn(
                "with save_only_model=True, training cannot resume from SaveBeforeLimit's "
                "checkpoint",
                RuntimeWarning,
                stacklevel=1,
            )
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size))
        self._is_output_in_memory = stopping.is_in_memory(args.output_dir or ".")
        self._lookout = stopping.Lookout(args.device, local_ranks, self._reserve)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._lookout is None or state.global_step >= state.max_steps:
            return
        self.reason = self._lookout.reason_to_stop(
            lambda: self._checkpoint_need(parts["model"], parts["optimizer"])
        )
        if not self.stopped:
            return
        if control.should_evaluate or _ends_evaluated_epoch(args, state):
            # The evaluation is left out. Its DataLoader would have drawn this seed.
            torch.empty((), dtype=torch.int64).random_()
        control.should_evaluate = False
        control.should_save = control.should_training_stop = True
        memory.release()

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not self.stopped:
            return
        name = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        self.checkpoint = os.path.join(args.output_dir or ".", name)
        # On its way out the Trainer would load the best checkpoint, for which there may be no
        # room, and under save_total_limit=1 delete every other.
        self._best, state.best_model_checkpoint = state.best_model_checkpoint, None
        if state.is_world_process_zero:
            _log.warning(
                "Stopped after step %d, since %s. Resume from %s",
                state.global_step,
                self.reason,
                self.checkpoint,
            )

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self.stopped:  # which the Trainer takes for the end of an epoch
            control.should_evaluate = control.should_save = False

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._best is not None:
            state.best_model_checkpoint = self._best
        if self._lookout is not None:
            self._lookout.close()
            self._lookout = None

    def _checkpoint_need(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Host tensors are written from where they lie. From a device, safetensors copies all the
        weights at once, and `torch.save` the optimizer's tensors one at a time."""
        weights, state = stopping.weights(model), stopping.optimizer_state([optimizer])
        copied = max(
            [sum(stopping.sizes(weights, off_host=True)), *stopping.sizes(state, off_host=True)]
        )
        files = sum(stopping.sizes(weights + state)) if self._is_output_in_memory else 0
        return copied + files


def _ends_evaluated_epoch(args: TrainingArguments, state: TrainerState) -> bool:
    epoch = float(state.epoch or 0)
    return args.eval_strategy == "epoch" and epoch.is_integer() and epoch >= (args.eval_delay or 0)
