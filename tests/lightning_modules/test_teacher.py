import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import MixedPrecision
from torch.utils.data import DataLoader, TensorDataset

from callbacks import GradientFlow
from lightning_modules import Teacher
from support.networks import images_and_labels, tiny_network


def fitted(folder, optimizer, scale=None, steps=10):
    teacher = Teacher(optimizer=optimizer, lr=1e-6).build(3, 32, network=tiny_network())
    scaled = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))] if scale else None
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    flow = GradientFlow(folder)
    trainer = Trainer(
        accelerator="cpu", max_steps=steps, limit_val_batches=0, callbacks=[flow], plugins=scaled, **quiet
    )
    trainer.fit(teacher, DataLoader(TensorDataset(*images_and_labels()), batch_size=8))
    return trainer.optimizers[0], flow.rows


def test_recorded_gradients_leave_out_the_loss_scale(tmp_path):
    plain, scaled = (max(fitted(tmp_path, "adamw", scale)[1][0]["norms"]) for scale in (None, 256.0))
    assert scaled == pytest.approx(plain, rel=0.1)


def test_a_first_step_that_overflows_leaves_fused_sgd_no_momentum(tmp_path, monkeypatch):
    sgd = torch.optim.SGD
    monkeypatch.setattr(
        torch.optim, "SGD", lambda *given, **more: sgd(*given, **more | {"fused": True})
    )  # as on a GPU
    assert not fitted(tmp_path, "sgd", 2.0**100, steps=1)[0].state
    assert fitted(tmp_path, "sgd", 1.0, steps=1)[0].state
