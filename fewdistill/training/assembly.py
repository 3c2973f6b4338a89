"""Give each stage its networks and its data, from the artifacts before it."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor

from callbacks import RecordViews, SaveMerger, SaveStudent, SaveTeacher, WeighSources
from datamodules import ImageDataModule
from datamodules.base import Feed
from datamodules.tasks import task_labels
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import MERGER, STUDENT, Job
from fewdistill.runs.results import boosting
from fewdistill_core.artifacts import PREDICTIONS, Artifact, serialise
from fewdistill_core.errors import require
from fewdistill_core.files import digest_of
from fewdistill_core.networks import Architecture, Network
from fewdistill_core.scores import out_of_bag_vote
from fewdistill_core.seeding import seeded
from fewdistill_core.sources.merging import mean_state
from fewdistill_core.sources.source import MergedTeachers
from lightning_modules import Merger, MetaDistiller, Teacher


@dataclass(frozen=True)
class Rehearsal:
    """A run's stages, built and untrained, with one teacher of each architecture."""

    teachers: list[Teacher]
    merged: MergedTeachers | None
    distiller: MetaDistiller


def assemble(run: Run, job: Job, stage: Any, data: ImageDataModule) -> list[Callback]:
    """Build `stage` in place, and return the callbacks that are particular to it."""
    folder, provenance = run.folder / job.name, run.provenance(job, data)
    if job == MERGER:
        _build_merger(run, stage, data, _teachers(run))
        data.feed = Feed("merger", unlabelled=True)
        return [SaveMerger(folder, data, provenance)]
    if job == STUDENT:
        teachers = [run.artifact(earlier) for earlier in run.inputs(job) if earlier != MERGER]
        _build_distiller(run, stage, data, load_merged(run, data) if teachers else None)
        if stage.start_from_teachers:
            _require_like_teachers(stage, [Architecture(**t.manifest["architecture"]) for t in teachers])
            stage.network.body.load_state_dict(mean_state(teacher.tensors() for teacher in teachers))
        data.feed = feed_of(stage)
        keys = {name: _source_key(name, stage, provenance) for name in stage.sources}
        return [
            WeighSources(run.caches, data, keys.get("external"), out_of_bag_logits(teachers, data)),
            RecordViews(run.caches, digest_of(data.fingerprint, data.unlabelled_fingerprint, data.look), keys),
            SaveStudent(folder, data, provenance),
        ]
    earlier = [run.artifact(teacher) for teacher in run.inputs(job)]
    data.use_bag(job.bag, stage.bag_size, boosting(earlier)[0] if earlier else None)
    data.feed.labels = _build_teacher(run, stage, data, job.bag)
    return [SaveTeacher(folder, data, provenance)]


def feed_of(distiller: MetaDistiller) -> Feed:
    views = distiller.views if distiller.sources_per_batch else 0
    return Feed(views=views, unlabelled=bool(distiller.sources), remixes=distiller.remixes)


def rehearse(run: Run, data: ImageDataModule) -> Rehearsal | None:
    """Build every network that is still to be trained, so that a bad name or shape stops the run at once."""
    if run.is_done(STUDENT):
        return None
    merged, teachers = None, []
    if MERGER in run.jobs:
        for job in run.teachers[: len(run.stage(run.teachers[0]).backbones)]:
            _build_teacher(run, teacher := run.stage(job), data, job.bag)
            teachers.append(teacher)
        networks = [teacher.network for teacher in teachers]
        merged = _build_merger(run, run.stage(MERGER), data, networks).source(len(data.class_names))
    _build_distiller(run, distiller := run.stage(STUDENT), data, merged)
    if distiller.start_from_teachers:
        _require_like_teachers(distiller, [teacher.architecture for teacher in teachers])
    return Rehearsal(teachers, merged, distiller)


def load_merged(run: Run, data: ImageDataModule) -> MergedTeachers:
    merger: Merger = run.stage(MERGER).build(_teachers(run), None)
    merger.merge.load_state_dict(run.artifact(MERGER).tensors())
    return merger.source(len(data.class_names))


def _teachers(run: Run) -> Iterator[Network]:
    require(run.teachers, "teachers is 0, so there is nothing to merge.")
    return (run.artifact(job).network() for job in run.teachers)


def _build_teacher(run: Run, teacher: Teacher, data: ImageDataModule, bag: int) -> np.ndarray:
    labels, task_classes = task_labels(data.splits["train"], data.class_names, teacher.tasks)
    # All teachers start from the same weights, which keeps their channels aligned for the merger.
    with seeded(run.settings["seed"], "teacher"):
        teacher.build(len(data.class_names), data.image_size, bag, task_classes)
    return labels


def _build_merger(run: Run, merger: Merger, data: ImageDataModule, teachers: Iterable[Network]) -> Merger:
    backbones = {run.stage(job).backbone_of(job.bag) for job in run.teachers}
    require(
        len(backbones) == 1 or merger.form == "projection",
        f"The channels of {' and '.join(sorted(backbones))} are not aligned. Set merger.form to projection.",
    )
    with seeded(run.settings["seed"], "merger"):
        return merger.build(teachers, data.sample())


def _build_distiller(
    run: Run, distiller: MetaDistiller, data: ImageDataModule, merged: MergedTeachers | None
) -> None:
    with seeded(run.settings["seed"], "student"):
        distiller.build(len(data.class_names), data.image_size, data.sample(), merged)


def _require_like_teachers(distiller: MetaDistiller, teachers: Sequence[Architecture]) -> None:
    require(
        teachers and all(teacher == distiller.architecture for teacher in teachers),
        "meta_distiller.start_from_teachers needs teachers with the student's backbone and backbone_args, and "
        "with no further tasks. Set it to false, or change those.",
    )


def out_of_bag_logits(teachers: Sequence[Artifact], data: ImageDataModule) -> Tensor | None:
    saved, groups = (
        [teacher.tensors(PREDICTIONS) for teacher in teachers],
        torch.tensor(data.splits["train"].groups),
    )
    return (
        out_of_bag_vote([t["train_logits"] for t in saved], [t["bag"] for t in saved], groups)
        if saved
        else None
    )


def _source_key(name: str, distiller: MetaDistiller, provenance: dict[str, Any]) -> str:
    if name == "merged":
        return str(provenance["made_from"])
    network = cast(Network, distiller.external_network)
    weights = hashlib.sha256(serialise(network.state_dict())).hexdigest()
    return digest_of(weights, network.image_size, network.normalisation, network.taps)
