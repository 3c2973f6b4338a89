"""How long a run's remaining work will take, from a few timed passes of its own networks."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import MERGER
from fewdistill.settings.trainer import default_precision, uses_cuda
from fewdistill.training.assembly import Rehearsal, feed_of
from fewdistill.training.memory import keep_freed_memory
from fewdistill_core.networks import Network
from fewdistill_core.sources.source import Source
from lightning_modules import MetaDistiller
from lightning_modules.stage import DTYPES, Stage

_TIMED_PIXELS = 32 * 64 * 64  # of a batch on a CPU, so that timing takes little time and memory
# Each in plain training steps.
_PREDICTION = 0.3
_MATCHING = 0.15
_META_UPDATE = {"cheap": 1.6, "exact": 13.0, "off": 0.0}


class Stopwatch:
    """Seconds per batch, on the run's device and in its precision."""

    def __init__(self, run: Run, data: ImageDataModule) -> None:
        cuda = uses_cuda(run.settings["trainer"])
        self.device = torch.device("cuda" if cuda else "cpu")
        precision = str(run.settings["trainer"].get("precision") or default_precision(cuda))
        # Lightning also takes 16, bf16, 32 and 64.
        self.dtype = next((DTYPES[name] for name in DTYPES if name.startswith(precision)), torch.float32)
        self.sample, self.batch_size = data.sample().to(self.device), data.batch_size

    def step(self, network: Network) -> float:
        network.to(self.device)

        def work(images: Tensor) -> None:
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype.itemsize == 2):
                logits = network.classify(images)
            logits.float().square().mean().backward()

        return self._time(work, network.image_size)

    @torch.no_grad()
    def forward(self, source: Source, size: int) -> float:
        source.prepare(self.device, self.dtype, self.sample[:1])
        return self._time(source, size)

    def _time(self, work: Callable[[Tensor], object], size: int) -> float:
        count = self.batch_size if self.device.type == "cuda" else _TIMED_PIXELS // size**2
        images = self.sample[: max(2, min(count, self.batch_size))]
        for _ in range(2):  # the first pass sets up kernels and memory
            started = time.perf_counter()
            work(images)
            if self.device.type == "cuda":
                torch.cuda.synchronize()
        return (time.perf_counter() - started) * self.batch_size / len(images)


def estimate(run: Run, data: ImageDataModule, rehearsal: Rehearsal, baseline: bool) -> dict[str, float]:
    """Seconds by stage on one device, for every unfinished stage from its start."""
    keep_freed_memory()
    watch, student = Stopwatch(run, data), rehearsal.distiller
    labelled = math.ceil(len(data.splits["train"]) / data.batch_size)
    held_out = (len(data.splits["val"]) + len(data.splits["test"])) / data.batch_size
    seconds = {}
    if pending := [job for job in run.jobs if job.section == "teacher" and not run.is_done(job)]:
        step = sum(watch.step(teacher.network) for teacher in rehearsal.teachers) / len(rehearsal.teachers)
        steps = _steps(rehearsal.teachers[0], labelled) + _PREDICTION * (labelled + held_out)
        seconds["teachers"] = len(pending) * steps * step
    passes = {}
    if rehearsal.merged:  # it holds one teacher of each architecture
        copies = len(run.teachers) / len(rehearsal.teachers)
        passes["merged"] = copies * watch.forward(rehearsal.merged, data.image_size)
        if not run.is_done(MERGER):
            seconds["merger"] = _steps(run.stage(MERGER), labelled) * passes["merged"]
    data.feed = feed_of(student)
    epoch, step = len(data.train_dataloader()), watch.step(student.network)
    if external := student.external_network:
        passes["external"] = watch.forward(student.sources["external"], external.image_size)
        if student.needs_probe:
            images = len(data.train_dataloader().examples.members)
            batches = images / data.batch_size if student.external_once else labelled
            seconds["external network"] = batches * passes["external"]
    steps = _steps(student, epoch)
    live = min(steps, student.views * epoch) if student.views else steps
    seconds["student"] = (steps * _relative_cost(student) + _PREDICTION * held_out) * step + live * sum(
        passes[name] for name in student.sources_per_batch
    )
    if baseline:
        seconds["baseline"] = (_steps(student, labelled) + _PREDICTION * held_out) * step
    return seconds


def in_words(seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    if total < 90:
        return "This should take about a minute or less."
    unit, length = ("hours", 3600) if total > 3 * 3600 else ("minutes", 60)
    parts = ", ".join(f"{name} {part / length:.1f}" for name, part in seconds.items())
    return f"This should take about {total / length:.0f} {unit}: {parts}."


def _steps(stage: Stage, epoch: int) -> int:
    return stage.epochs * epoch if stage.epochs else stage.steps or 0


def _relative_cost(student: MetaDistiller) -> float:
    meta = _META_UPDATE[student.hypergradient] / student.meta_every if student.guidance.phases else 0
    return 1 + _MATCHING * len(student.guidance.scales) + meta
