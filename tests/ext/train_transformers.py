"""One run of transformers' Trainer."""

import os

import scenes
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import memory
from memory.ext.transformers import SaveBeforeLimit


class Net(scenes.Net):
    def forward(self, x, return_loss=True):  # which has the Trainer evaluate it without labels
        return super().forward(x)


class Trouble(TrainerCallback):
    def __init__(self, room, stop_at):
        self.room, self.stop_at = room, stop_at
        self.events = []

    def on_step_end(self, args, state, control, **_):
        if args.process_index != args.world_size - 1:
            return
        if self.room and state.global_step == 1:
            scenes.limit_job(self.room)
        elif self.room:
            scenes.leak()
        if state.global_step == self.stop_at:
            scenes.pass_soft_limit()

    def on_evaluate(self, args, state, control, **_):
        self.events.append(f"evaluate {state.global_step}")

    def on_save(self, args, state, control, **_):
        self.events.append(f"save {state.global_step}")


def train(room=None, stop_at=None, resume=None, guarded=True, reserve=None, **arguments):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    arguments = {"save_strategy": "no"} | arguments
    args = TrainingArguments(
        output_dir="out",
        num_train_epochs=scenes.EPOCHS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        use_cpu=True,
        disable_tqdm=True,
        ddp_backend="gloo" if ranks > 1 else None,
        **arguments,
    )
    scenes.seed(99 if resume else 0)
    data = [{"x": x} for x in scenes.samples(ranks)]
    trouble, callback = Trouble(room, stop_at), SaveBeforeLimit(reserve=reserve)
    callbacks = [trouble, callback] if guarded else [trouble]
    trainer = Trainer(Net(), args, train_dataset=data, eval_dataset=data, callbacks=callbacks)
    try:
        trainer.train(resume_from_checkpoint=resume)
    except (torch.OutOfMemoryError, memory.OutOfMemoryError):
        return {"refused": True, "step": trainer.state.global_step}
    return {
        "step": trainer.state.global_step,
        "weights": scenes.digest(trainer.model),
        "stopped": callback.stopped,
        "checkpoint": callback.checkpoint,
        "events": trouble.events,
        "best": trainer.state.best_model_checkpoint,
    }


if __name__ == "__main__":
    scenes.main(train)
