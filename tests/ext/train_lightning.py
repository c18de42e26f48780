"""One run of Lightning's Trainer."""

import importlib
import os

import scenes
import torch
from torch.utils.data import DataLoader

import memory
from memory.ext import lightning_bookmark
from memory.ext.lightning import SaveBeforeLimit

pl = importlib.import_module(os.environ.get("TEST_LIGHTNING", "lightning.pytorch"))


class Model(pl.LightningModule):
    def __init__(self, room, stop_at, ballast):
        super().__init__()
        self.room, self.stop_at = room, stop_at
        self.net = scenes.Net(ballast)
        self.register_buffer("average", torch.zeros(1))
        self.events = []
        self.limit = None

    def training_step(self, batch, batch_idx):
        if self.global_rank == self.trainer.world_size - 1 and batch_idx % 2 == 0:
            if self.room and self.global_step == 0:
                self.limit = scenes.limit_job(self.room)
            elif self.room:
                scenes.leak()
            if self.global_step + 1 == self.stop_at:
                scenes.pass_soft_limit()
        loss = self.net(batch)["loss"]
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average += self.net.layers[2].bias.detach()

    def validation_step(self, batch, batch_idx):
        self.events.append(f"validate {self.global_step} {batch_idx}")
        self.log("val_loss", self.net(batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.layers.parameters(), 0.01)
        # No epoch is good enough, so that each one's end changes the rate.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=100, threshold_mode="abs"
        )
        monitor = "val_loss" if self.trainer.limit_val_batches else "loss"
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": monitor}}


class StatefulLoader:
    def __init__(self, data):
        self.batches, self.position = data.split(2), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for _ in range(len(self)):
            self.position += 1
            yield self.batches[self.position * 3 % len(self)] * self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def make_loader(kind, data):
    if kind == "stateful":
        return StatefulLoader(data)
    generator = torch.Generator().manual_seed(5) if kind == "generator" else None
    return DataLoader(data, 2, True, num_workers=int(kind == "workers"), generator=generator)


def train(
    room=None,
    stop_at=None,
    resume=None,
    guarded=True,
    loader="plain",
    ballast=0,
    missing=None,
    usual_callbacks=False,
    **arguments,
):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if missing:
        lightning_bookmark._PRIVATE += (missing,)
    scenes.seed((99 if resume else 0) + int(os.environ.get("RANK", 0)))
    model, callback = Model(room, stop_at, ballast), SaveBeforeLimit()
    callbacks = [callback] if guarded else []
    if usual_callbacks:
        callbacks.append(pl.callbacks.EarlyStopping("val_loss", patience=9))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        min_epochs=scenes.EPOCHS,
        max_epochs=scenes.EPOCHS,
        accumulate_grad_batches=2,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=usual_callbacks,
        enable_progress_bar=usual_callbacks,
        enable_model_summary=False,
        **arguments,
    )
    data = scenes.samples(ranks)
    try:
        trainer.fit(model, make_loader(loader, data), DataLoader(data, 7), ckpt_path=resume)
    except (torch.OutOfMemoryError, memory.OutOfMemoryError):
        return {"refused": True, "step": trainer.global_step}
    return {
        "step": trainer.global_step,
        "weights": scenes.digest(model),
        "stopped": callback.stopped,
        "checkpoint": callback.checkpoint,
        "events": model.events,
        "room_left": model.limit and model.limit - scenes.used(),
    }


if __name__ == "__main__":
    scenes.main(train)
