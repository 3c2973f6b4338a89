"""Give each stage its networks and its data, from the artifacts before it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor

from callbacks import RecordViews, SaveMerger, SaveStudent, SaveTeacher
from datamodules import ImageDataModule
from datamodules.base import Feed
from datamodules.tasks import task_labels
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, MERGER, STUDENT, Job
from fewdistill.runs.results import SOURCE_TITLES, boosting
from fewdistill.training.embedding import external_network
from fewdistill_core.artifacts import PREDICTIONS
from fewdistill_core.errors import require
from fewdistill_core.files import digest_of
from fewdistill_core.networks import Network, NetworkSpec
from fewdistill_core.scores import out_of_bag_vote
from fewdistill_core.seeding import seeded
from fewdistill_core.sources import External, MergedTeachers, Source, StoredExternal
from fewdistill_core.sources.embeddings import Embeddings, widths_of
from fewdistill_core.sources.merging import mean_state
from fewdistill_core.sources.probe import FittedProbe
from lightning_modules import Merger, MetaDistiller, Teacher

log = logging.getLogger("fewdistill")
_REHEARSAL_SAMPLE = 4


@dataclass(frozen=True)
class Rehearsal:
    """A run's stages, built and untrained, with one teacher of each architecture."""

    teachers: list[Teacher]
    teacher_labels: np.ndarray | None
    merger: Merger | None
    external: Network | None
    distiller: MetaDistiller


def assemble(run: Run, job: Job, stage: Any, data: ImageDataModule) -> list[Callback]:
    """Build `stage` in place, and return the callbacks that are particular to it."""
    folder, provenance = run.folder / job.name, run.provenance(job, data)
    if job == MERGER:
        _build_merger(run, stage, _teachers(run), data.sample())
        data.feed = Feed("merger", unlabelled=True)
        return [SaveMerger(folder, data, provenance)]
    if job == STUDENT:
        teachers = [run.artifact(earlier) for earlier in run.inputs(job) if earlier != MERGER]
        merged = load_merged(run, data) if teachers else None
        _build_distiller(run, stage, data, data.sample(), merged, _external_source(run, stage, data))
        if stage.start_from_teachers:
            _require_like_teachers(stage, [NetworkSpec(**t.manifest["architecture"]) for t in teachers])
            stage.network.body.load_state_dict(mean_state(teacher.tensors() for teacher in teachers))
        data.feed = feed_of(stage)
        images = digest_of(data.fingerprint, data.unlabelled_fingerprint, data.look)
        return [RecordViews(run.caches, images), SaveStudent(folder, data, provenance)]
    earlier = [run.artifact(teacher) for teacher in run.inputs(job)]
    data.use_bag(job.bag, stage.bag_size, boosting(earlier)[0] if earlier else None)
    data.feed.labels = _build_teacher(run, stage, data, job.bag)
    return [SaveTeacher(folder, data, provenance)]


def weigh_sources(distiller: MetaDistiller, data: ImageDataModule, announce: bool) -> None:
    distiller.weigh(data.training_set())
    weighing = distiller.guidance.weighing
    for name, accuracy in weighing.accuracy.items() if announce else ():
        trust = weighing.trust[name]
        outcome = f"trust {trust:.2f}" if trust else "left out, as the rest do as well alone"
        title = SOURCE_TITLES.get(name, name)
        log.info(
            "Held out, the %s: %.1f%% right, as a mean over the classes; %s.", title, 100 * accuracy, outcome
        )


def feed_of(distiller: MetaDistiller) -> Feed:
    views = distiller.views if any(source.is_live for source in distiller.sources.values()) else 0
    return Feed(views=views, unlabelled=bool(distiller.sources), remixes=distiller.remixes)


def rehearse(run: Run, data: ImageDataModule) -> Rehearsal | None:
    """Build every network that is still to be trained, so that a bad name or shape stops the run at once."""
    if run.is_done(STUDENT):
        return None
    teachers, labels, merger = [], None, None
    distiller, sample = run.stage(STUDENT), data.sample()[:_REHEARSAL_SAMPLE]
    if MERGER in run.jobs:
        for job in run.teachers[: len(run.stage(run.teachers[0]).backbones)]:
            labels = _build_teacher(run, teacher := run.stage(job), data, job.bag)
            teachers.append(teacher)
        networks = (teachers[job.bag % len(teachers)].network for job in run.teachers)
        merger = _build_merger(run, run.stage(MERGER), networks, sample)
    external = external_network(run, data) if distiller.external_spec(data.image_size) else None
    merged = merger.source(len(data.class_names)) if merger else None
    _build_distiller(
        run, distiller, data, sample, merged, _stand_in(external, distiller, data) if external else None
    )
    if distiller.start_from_teachers:
        _require_like_teachers(distiller, [teacher.network.spec for teacher in teachers])
    return Rehearsal(teachers, labels, merger, external, distiller)


def load_merged(run: Run, data: ImageDataModule) -> MergedTeachers:
    merger: Merger = run.stage(MERGER).build(_teachers(run), None)
    merger.merge.load_state_dict(run.artifact(MERGER).tensors())
    saved, train = [run.artifact(job).tensors(PREDICTIONS) for job in run.teachers], data.splits["train"]
    vote = out_of_bag_vote(
        [t["train_logits"] for t in saved], [t["bag"] for t in saved], torch.tensor(train.groups)
    )
    return merger.source(len(data.class_names), vote[train.counted])


def _external_source(run: Run, distiller: MetaDistiller, data: ImageDataModule) -> Source | None:
    if not distiller.external_spec(data.image_size):
        return None
    if not distiller.needs_probe or not run.is_done(EMBEDDINGS):  # or the student is only to be evaluated
        return _stand_in(external_network(run, data), distiller, data)
    fitted = FittedProbe.from_tensors(run.artifact(EMBEDDINGS).tensors())
    if distiller.external_once:
        embeddings = Embeddings.open(run.home(EMBEDDINGS))
        return StoredExternal(embeddings.vectors, embeddings.widths, fitted)
    return External(external_network(run, data), distiller.needs_external, len(data.class_names), fitted)


def _stand_in(network: Network, distiller: MetaDistiller, data: ImageDataModule) -> Source:
    """The external source with a probe that says nothing, for when there are no embeddings."""
    if not distiller.needs_probe:
        return External(network)
    widths, classes = widths_of(network), len(data.class_names)
    blank = FittedProbe.blank(sum(widths), len(data.splits["train"].counted), classes)
    if distiller.external_once:
        images = len(data.splits["train"]) + len(data.unlabelled) + distiller.remixes
        return StoredExternal(torch.zeros(sum(widths)).expand(images, -1), widths, blank)
    return External(network, distiller.needs_external, classes, blank)


def _teachers(run: Run) -> Iterator[Network]:
    require(run.teachers, "teachers is 0, so there is nothing to merge.")
    return (run.artifact(job).network() for job in run.teachers)


def _build_teacher(run: Run, teacher: Teacher, data: ImageDataModule, bag: int) -> np.ndarray:
    labels, task_classes = task_labels(data.splits["train"], data.class_names, teacher.tasks)
    # All teachers start from the same weights, which keeps their channels aligned for the merger.
    with seeded(run.settings["seed"], "teacher"):
        teacher.build(len(data.class_names), data.image_size, bag, task_classes)
    return labels


def _build_merger(run: Run, merger: Merger, teachers: Iterable[Network], sample: Tensor) -> Merger:
    backbones = {run.stage(job).backbone_of(job.bag) for job in run.teachers}
    require(
        len(backbones) == 1 or merger.form == "projection",
        f"The channels of {' and '.join(sorted(backbones))} are not aligned. Set merger.form to projection.",
    )
    with seeded(run.settings["seed"], "merger"):
        return merger.build(teachers, sample)


def _build_distiller(
    run: Run,
    distiller: MetaDistiller,
    data: ImageDataModule,
    sample: Tensor,
    merged: MergedTeachers | None,
    external: Source | None,
) -> None:
    with seeded(run.settings["seed"], "student"):
        distiller.build(len(data.class_names), data.image_size, sample, merged, None, external)


def _require_like_teachers(distiller: MetaDistiller, teachers: Sequence[NetworkSpec | None]) -> None:
    shapes = [
        spec and (spec.name, spec.outputs, spec.image_size, spec.args)
        for spec in (distiller.network.spec, *teachers)
    ]
    require(
        teachers and all(shape == shapes[0] for shape in shapes),
        "meta_distiller.start_from_teachers needs teachers with the student's backbone and backbone_args, and "
        "with no further tasks. Set it to false, or change those.",
    )
