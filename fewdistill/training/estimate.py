"""How long a run's remaining work will take, from a few real steps of each stage.

It leaves out checkpoints, and counts steps that may be skipped or that teachers may retire from.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException

from datamodules import ImageDataModule
from datamodules.loaders import Feed
from datamodules.whole_images import WholeImages
from fewdistill.estimator.candidates import listed_ms
from fewdistill.estimator.slow_networks import sample_of, sees_all
from fewdistill.estimator.teachers import examples_of
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, MERGER, STUDENT, Job
from fewdistill.settings.devices import placement, precision_of
from fewdistill.settings.trainer import cluster_environment, quiet_lightning
from fewdistill.training.assembly import Rehearsal, feed_of
from fewdistill.training.embedding import embedder_of, images_to_embed
from fewdistill.training.memory import keep_freed_memory
from fewdistill_core.errors import Terminated
from fewdistill_core.features.extraction import Embedder
from fewdistill_core.system import usable_cores
from lightning_modules import MetaDistiller
from lightning_modules.stage import Stage

_WORTH_TIMING = 100  # steps of the student; timing a shorter run would be a large part of it
_MOST_TIMED_STEPS = 8
_TIMED_IMAGES = 8
_USUAL_FIT = 10.0  # seconds
_TUNING = 1.3  # times a pass in onnxruntime, that an image takes in a step of fine-tuning
_ASKED_LAST = 0.1  # of the images, that reach the last stage of a cascade
_JOB = 0.7  # seconds to start and save one
_OUTPUTS = {"onnx": 15.0, "report": 6.0}  # seconds, which hardly depend on the data or the device
_PREDICTION = 0.3  # of a training step


def estimate(
    run: Run, data: ImageDataModule, rehearsal: Rehearsal, baseline: MetaDistiller | None
) -> dict[str, float]:
    """Seconds by stage on one device, for every unfinished stage from its start. Nothing for a short run."""
    student, trainer = rehearsal.distiller, run.trainer
    students_feed = feed_of(student)
    steps = _steps(student, data.feeding(students_feed))
    if steps < _WORTH_TIMING:
        return {}
    keep_freed_memory()
    if (device := placement(trainer)[0]).type == "cuda":
        torch.cuda.set_device(device)  # which the clock then waits for
    held_out = _PREDICTION * (len(data.splits["val"]) + len(data.splits["test"])) / data.batch_size
    images = data.sample()[: data.batch_size].to(device)

    def whole(stage: Stage, feed: Feed, timed_steps: int = 1) -> float:
        fed = data.feeding(feed)
        return (_steps(stage, fed) + held_out) * seconds_per_step(stage, fed, trainer, timed_steps)

    seconds: dict[str, float] = {}
    if (network := rehearsal.embedded) and not run.is_done(EMBEDDINGS):
        parts = images_to_embed(run, data, network)
        each = _seconds_to_embed(embedder_of(run, network, trainer), parts[0])
        seconds["embeddings"] = each * sum(len(part.names) for part in parts)
    if pending := [job for job in run.jobs if job.section == "teacher" and not run.is_done(job)]:
        by_backbone = [_JOB + whole(teacher, rehearsal.teachers_feed) for teacher in rehearsal.teachers]
        seconds["teachers"] = len(pending) * sum(by_backbone) / len(by_backbone)
    if rehearsal.merger and not run.is_done(MERGER):
        rehearsal.merger.requires_grad_()  # the rehearsed student's source froze it
        fed = data.feeding(Feed(unlabelled=True))
        seconds["merger"] = _steps(rehearsal.merger, fed) * seconds_per_step(rehearsal.merger, fed, trainer, 1)
    seconds["student"] = whole(student, students_feed, min(student.settings.meta_every, _MOST_TIMED_STEPS))
    if student.settings.views:
        recorded = max(0, steps - student.settings.views * len(data.feeding(students_feed).train_dataloader()))
        live = [source for source in student.sources.values() if source.is_live]
        spared = recorded * sum(seconds_of(partial(source.to(images.device), images)) for source in live)
        seconds["student"] = max(seconds["student"] - spared, seconds["student"] / 10)
    if baseline:
        seconds["baseline"] = whole(baseline, feed_of(baseline))
    seconds |= {name: usual for name, usual in _OUTPUTS.items() if getattr(run.general, name)}
    return seconds


def _seconds_to_embed(embedder: Embedder, images: WholeImages) -> float:
    last = np.arange(len(images.names))[-_TIMED_IMAGES:]  # remixes, if there are any, which take time to make
    return seconds_of(lambda: embedder.vectors(images.at(last, embedder.device))) / len(last)


def estimate_estimator(run: Run, data: ImageDataModule) -> dict[str, float]:
    """Seconds by job for the default recipe on a CPU, from the shipped tables. Nothing for other networks."""
    plan, held_out = run.estimator_jobs.recipe_plan, len(data.splits["val"]) + len(data.splits["test"])
    costs = [listed_ms(spec) for spec in plan.networks]
    if (
        run.is_done(STUDENT)
        or placement(run.trainer)[0].type != "cpu"
        or None in costs
        or plan.settings.student.on_patches
    ):
        return {}
    images, pace = len(examples_of(data, plan)), 1 / (1000 * min(torch.get_num_threads(), usable_cores()))
    seconds = {"teachers": 0.0, "student": _USUAL_FIT}
    for number, (spec, ms) in enumerate(zip(plan.networks, cast(list[float], costs), strict=True)):
        if not run.is_done(Job("teacher", number)):
            seconds["teachers"] += pace * ms * (images if sees_all(spec) else len(data.splits["train"]))
        if not number or spec.is_shipped:  # each stage passes on about half
            seconds["student"] += pace * ms * held_out / 2**number
    for spec in plan.sampled_networks:
        sample, asked = sample_of(data.splits["train"]), _ASKED_LAST * (len(data.splits["train"]) + held_out)
        seconds["student"] += pace * (listed_ms(spec) or 0) * (asked + (0 if sample is None else len(sample)))
    if steps := plan.settings.student.steps:
        seconds["student"] += (
            pace * (costs[0] or 0) * (_TUNING * steps * data.batch_size + 3 * images + held_out)
        )
    return seconds | {name: usual for name, usual in _OUTPUTS.items() if getattr(run.general, name)}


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


def _steps(stage: Stage, data: ImageDataModule) -> int:
    return math.ceil(stage.epochs * len(data.train_dataloader())) if stage.epochs else stage.steps or 0
