"""How long a run's remaining work will take, from a few real steps of each stage.

It leaves out checkpoints, and counts steps that may be skipped or that teachers may retire from.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor

from datamodules import ImageDataModule
from datamodules.feed import Feed
from datamodules.whole_images import WholeImages
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, MERGER
from fewdistill.settings.devices import placement, precision_of
from fewdistill.settings.trainer import cluster_environment
from fewdistill.training.assembly import Rehearsal, feed_of
from fewdistill.training.embedding import embedder_of, images_to_embed
from fewdistill.training.memory import keep_freed_memory
from fewdistill.training.stage_cli import quiet_lightning
from fewdistill_core.batches import spread_over
from fewdistill_core.errors import Terminated
from fewdistill_core.features.extraction import Embedder, Features
from fewdistill_core.fitting.fit import fit, folds_in
from fewdistill_core.networks import Network
from fewdistill_core.networks.cpu_layers import adapt_layers
from fewdistill_core.networks.head import DepthHead
from lightning_modules import MetaDistiller
from lightning_modules.stage import Stage

_WORTH_TIMING = 100  # steps of the student; timing a shorter run would be a large part of it
_MANY_IMAGES = 2000  # which take minutes to show a pretrained network, however few the steps
_MOST_TIMED_STEPS = 8
_PASSES_PER_STEP = 4
_TIMED_IMAGES, _FITTED_IMAGES = 8, 2000
_JOB = 0.7  # seconds to start and save one
_OUTPUTS = {"onnx": 15.0, "report": 6.0}  # seconds, which hardly depend on the data or the device
_PREDICTION = 0.3  # of a training step


def estimate(
    run: Run, data: ImageDataModule, rehearsal: Rehearsal, baseline: MetaDistiller | None
) -> dict[str, float]:
    """Seconds by stage on one device, for every unfinished stage from its start. Nothing for a short run."""
    student, trainer = rehearsal.distiller, run.trainer
    has_long_passes = student.network.head and len(data.store.images) >= _MANY_IMAGES
    students_feed = feed_of(student, data)
    steps = _steps(student, data, students_feed)
    if steps < _WORTH_TIMING and not has_long_passes:
        return {}
    keep_freed_memory()
    if (device := placement(trainer)[0]).type == "cuda":
        torch.cuda.set_device(device)  # which the clock then waits for
    held_out = _PREDICTION * (len(data.splits["val"]) + len(data.splits["test"])) / data.batch_size
    images = data.sample()[: _TIMED_IMAGES if student.network.head else data.batch_size].to(device)

    def whole(stage: Stage, feed: Feed, timed_steps: int = 1) -> float:
        if isinstance(stage, MetaDistiller) and stage.network.head:
            return _from_probe(stage, data, feed, images)
        steps = _steps(stage, data, feed)
        return (steps + held_out) * seconds_per_step(stage, data, trainer, timed_steps) if steps else 0

    seconds: dict[str, float] = {}
    for number, network in enumerate(rehearsal.embedded if not run.is_done(EMBEDDINGS) else ()):
        embedder, parts = (
            embedder_of(run, number, network, trainer),
            images_to_embed(run, data, number, network),
        )
        each = _seconds_to_embed(embedder, parts[0])
        seconds["embeddings"] = seconds.get("embeddings", 0) + each * sum(len(part.names) for part in parts)
    if pending := [job for job in run.jobs if job.section == "teacher" and not run.is_done(job)]:
        by_backbone = [_JOB + whole(teacher, rehearsal.teachers_feed) for teacher in rehearsal.teachers]
        seconds["teachers"] = len(pending) * sum(by_backbone) / len(by_backbone)
    if rehearsal.merger and not run.is_done(MERGER):
        rehearsal.merger.requires_grad_()  # the rehearsed student's source froze it
        feed = Feed(unlabelled=True, vectors=rehearsal.teachers_feed.vectors)
        seconds["merger"] = _steps(rehearsal.merger, data, feed) * seconds_per_step(
            rehearsal.merger, data, trainer, 1
        )
    seconds["student"] = whole(student, students_feed, min(student.meta_every, _MOST_TIMED_STEPS))
    if student.views and not student.network.head:
        recorded = max(0, steps - student.views * len(data.train_dataloader()))
        live = [source for source in student.sources.values() if source.is_live]
        spared = recorded * sum(seconds_of(partial(source.to(images.device), images)) for source in live)
        seconds["student"] = max(seconds["student"] - spared, seconds["student"] / 10)
    if student.network.head:
        seconds["student"] += _seconds_to_fit(student, data, rehearsal.embedded)
    if baseline:
        seconds["baseline"] = whole(baseline, feed_of(baseline, data))
    seconds |= {name: usual for name, usual in _OUTPUTS.items() if getattr(run.general, name)}
    return seconds


def _seconds_to_embed(embedder: Embedder, images: WholeImages) -> float:
    last = np.arange(len(images.names))[-_TIMED_IMAGES:]  # remixes, if there are any, which take time to make
    return seconds_of(lambda: embedder.vectors(images.at(last, embedder.device))) / len(last)


def _seconds_to_fit(student: MetaDistiller, data: ImageDataModule, networks: Sequence[Network]) -> float:
    """The fit and its cross-validation, from one fit to made-up vectors of some of the images."""
    examples = data.examples(student.remixes)
    some = examples[spread_over(torch.arange(len(examples)), _FITTED_IMAGES)]
    if len(some.classes[some.is_counted].unique()) < 2:
        return 0
    *teachers, ours = (
        Features(torch.randn(len(some), sum(widths), generator=torch.Generator()), widths)
        for widths in (*(network.widths for network in networks), cast(DepthHead, student.network.head).widths)
    )
    started = _now()
    fit(data.task, teachers, some, student=ours)
    return (_now() - started) * (len(examples) + sum(len(kept) for _, kept in folds_in(examples))) / len(some)


@torch.no_grad()
def _from_probe(student: MetaDistiller, data: ImageDataModule, feed: Feed, images: Tensor) -> float:
    """Real steps would need the stored views and the fitted head, so its layers' passes are timed."""
    network, cut, steps = student.network.to(images.device), student.learner.cut, _steps(student, data, feed)
    adapt_layers(network)
    members = len(data.train_dataloader().examples.members)
    held_out = len(data.splits["val"]) + len(data.splits["test"])
    # The tail runs far more often than the rest, and as a difference it would take all of their noise.
    trunk = seconds_of(partial(cut.trunk, images)) / len(images) if cut else 0
    tail = seconds_of(partial(cut.tail, cut.trunk(images)) if cut else partial(network, images)) / len(images)
    tail_passes = _PASSES_PER_STEP * steps * data.batch_size + members * (2 if student.sources else 1)
    return (
        held_out * (trunk + tail)
        + members * min(feed.views, math.ceil(steps * data.batch_size / members)) * trunk
        + tail_passes * tail
    )


def in_words(seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    if total < 90:
        return "This should take about a minute or less."
    unit, length = ("hours", 3600) if total > 3 * 3600 else ("minutes", 60)
    parts = ", ".join(f"{name} {part / length:.1f}" for name, part in seconds.items())
    return f"This should take about {total / length:.0f} {unit}: {parts}."


def seconds_per_step(stage: Stage, data: ImageDataModule, settings: dict[str, Any], steps: int) -> float:
    """The first step sets up kernels and memory, and is not counted."""
    ends, device = list[float](), placement(settings)[0]

    class Clock(Callback):
        def on_train_batch_end(self, *_: Any) -> None:
            ends.append(_now())

    with quiet_lightning():
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            precision=precision_of(settings),  # type: ignore[arg-type]
            max_steps=steps + 1,
            limit_val_batches=0,
            callbacks=[Clock()],
            plugins=[*cluster_environment(distributed=False)],
            barebones=True,
        )
        try:
            trainer.fit(stage, datamodule=data)
        except SIGTERMException:
            raise Terminated from None
        finally:
            data.trainer = None
    return (ends[-1] - ends[0]) / steps


@torch.no_grad()
def seconds_of(work: Callable[[], object]) -> float:
    work()
    started = _now()
    work()
    return _now() - started


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _steps(stage: Stage, data: ImageDataModule, feed: Feed) -> int:
    data.feed = feed
    return math.ceil(stage.epochs * len(data.train_dataloader())) if stage.epochs else stage.steps or 0
