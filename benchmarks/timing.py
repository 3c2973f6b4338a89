"""The yardstick, and a way to time a Trainer's steps in turn with it."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import timm
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from fewdistill.settings.devices import default_precision
from fewdistill_core.optimizers import OptimizerName, build_optimizer

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
PRECISION = default_precision(CUDA)
DTYPE = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}[PRECISION]
IMAGE_SIZE = 224 if CUDA else 64
BATCH, CLASSES = 32, 10


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = now()
    for _ in range(repeats):
        work()
    return now() - start


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE)


def bare_network() -> nn.Module:
    return timm.create_model("resnet18", num_classes=CLASSES).to(DEVICE).to(memory_format=torch.channels_last)


def random_images() -> Tensor:
    return torch.rand(BATCH, 3, IMAGE_SIZE, IMAGE_SIZE, device=DEVICE).to(memory_format=torch.channels_last)


def yardstick(optimizer_name: OptimizerName) -> Callable[[], None]:
    """One step of a bare loop: timm's ResNet-18 as it comes, preloaded tensors, the stages' own optimiser."""
    network, images = bare_network(), random_images()
    labels = torch.randint(CLASSES, (BATCH,), device=DEVICE)
    optimizer = build_optimizer(optimizer_name, network.parameters(), 1e-3, 1e-4)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=torch.float16 == DTYPE)

    def step() -> None:
        optimizer.zero_grad()
        with autocast():
            loss = F.cross_entropy(network(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


class InTurnWithYardstick(Callback):
    """Times `block` of the Trainer's steps, with all that lies between them, then as many of the yardstick."""

    latest: "InTurnWithYardstick"

    def __init__(self, optimizer: OptimizerName, block: int) -> None:
        self.step, self.block = yardstick(optimizer), block
        self.ratios: list[float] = []
        self.started = now()
        InTurnWithYardstick.latest = self

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step % self.block == 0:
            self.ratios.append((now() - self.started) / seconds(self.step, self.block))
            self.started = now()

    @property
    def ratio(self) -> float:
        return median(self.ratios[1:])  # the first block warms up
