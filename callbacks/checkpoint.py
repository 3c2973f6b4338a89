"""Periodic, atomic checkpoints from which a stage resumes bit for bit."""

import io
import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import TorchCheckpointIO

from fewdistill_core.errors import FewdistillError
from fewdistill_core.files import write_bytes
from fewdistill_core.migration import migrated_checkpoint
from fewdistill_core.seeding import derive_seed

_STEPS_BETWEEN_AGREEMENTS = 10


class Checkpoint(Callback):
    """Saves every so many seconds and on SIGTERM. It seeds each step, so no generator's state need be saved."""

    def __init__(self, path: Path, seconds: float, seed: int) -> None:
        self.path, self.seconds, self.seed = path, seconds, seed

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        seed = derive_seed(self.seed, trainer.global_step, trainer.global_rank)
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # After an epoch's last batch, validation comes first.
        if not trainer.is_last_batch and (
            trainer.world_size == 1 or trainer.global_step % _STEPS_BETWEEN_AGREEMENTS == 0
        ):
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer)

    def _save_if_due(self, trainer: Trainer) -> None:
        due = trainer.received_sigterm or time.monotonic() - self._saved_at >= self.seconds
        # A Trainer resumed at its last step would skip the hooks that write the artifact.
        if trainer.strategy.broadcast(due) and trainer.global_step < trainer.estimated_stepping_batches:
            trainer.save_checkpoint(self.path, weights_only=False)
            self._saved_at = time.monotonic()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes by renaming, and names the file when it cannot be written or read."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_bytes(Path(path), content.getvalue())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        if not zipfile.is_zipfile(path):
            raise FewdistillError(
                f"The checkpoint {path} is missing or truncated. Delete it to start this stage again; "
                "finished stages are kept."
            )
        return migrated_checkpoint(torch.load(path, map_location="cpu", weights_only=True))
