"""Give each stage its networks and its data, from the artifacts before it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules import ImageDataModule
from datamodules.loaders import Feed
from datamodules.tasks import task_labels
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, MERGER, STUDENT, Job
from fewdistill.runs.results import boosting
from fewdistill.training.embedding import StoredEmbeddings, frozen_network
from fewdistill_core.artifacts import PREDICTIONS
from fewdistill_core.errors import require
from fewdistill_core.networks import Network, NetworkSpec
from fewdistill_core.scores import out_of_bag_vote
from fewdistill_core.seeding import seeded
from fewdistill_core.sources import External, MergedTeachers, Source, StoredExternal
from fewdistill_core.sources.merging import mean_state
from lightning_modules import Merger, MetaDistiller, Teacher

log = logging.getLogger("fewdistill")
_REHEARSAL_SAMPLE = 4


@dataclass(frozen=True)
class Rehearsal:
    """A run's stages, built and untrained, with one teacher of each architecture."""

    teachers: list[Teacher]
    teachers_feed: Feed
    merger: Merger | None
    embedded: Network | None
    distiller: MetaDistiller


def assemble(run: Run, job: Job, stage: Any, data: ImageDataModule) -> tuple[ImageDataModule, Tensor | None]:
    """Build `stage` in place. Return the data as it trains on that, and the corrected labels, if any."""
    earlier = [run.artifact(each) for each in run.graph.inputs(job) if each != MERGER]
    if job == MERGER:
        _build_merger(run, stage, _teachers(run), data.sample())
        return data.feeding(Feed("merger", unlabelled=True)), None
    if job == STUDENT:
        # A finished student may outlive its embeddings; it is only evaluated, and needs just their shapes.
        has_embeddings = run.graph.needs_embeddings(job) and run.is_done(EMBEDDINGS)
        stored = StoredEmbeddings.of(run) if has_embeddings else _blank(run, _embedded(run), data)
        _build_distiller(run, stage, data, data.sample(), load_merged(run, data) if earlier else None, stored)
        if stage.settings.start_from_teachers:
            _require_like_teachers(stage, [NetworkSpec(**t.manifest["architecture"]) for t in earlier])
            stage.network.body.load_state_dict(mean_state(teacher.tensors() for teacher in earlier))
        return data.feeding(feed_of(stage)), stored.corrected_labels if stored else None
    labels, weights = _build_teacher(run, stage, data, job), boosting(earlier)[0] if earlier else None
    return data.bag(job.bag, stage.settings.bag_size, weights, labels), None


def feed_of(distiller: MetaDistiller) -> Feed:
    own, has_views = distiller.settings, any(source.is_live for source in distiller.sources.values())
    return Feed(views=own.views if has_views else 0, unlabelled=bool(distiller.sources), remixes=own.remixes)


def rehearse(run: Run, data: ImageDataModule) -> Rehearsal | None:
    """Build every network that is still to be trained, so that a bad name or shape stops the run at once."""
    if run.is_done(STUDENT):
        return None
    require(
        data.task.has_classes,
        f"The paper's bags, maps and meta-networks need classes, so the task {data.selection.task} takes only "
        "the default recipe on frozen networks.",
    )
    embedded, stage = _embedded(run), run.paper_jobs.stage
    teachers, feed, merger, merged = [], Feed(), None, None
    distiller, sample = stage(STUDENT), data.sample()[:_REHEARSAL_SAMPLE]
    if MERGER in run.jobs:
        for job in run.teachers[: len(run.teacher.backbones)]:
            feed = Feed(labels=_build_teacher(run, teacher := stage(job), data, job))
            teachers.append(teacher)
        networks = (teachers[job.bag % len(teachers)].network for job in run.teachers)
        merger = _build_merger(run, stage(MERGER), networks, sample)
        merged = merger.source(len(data.outputs))
    _build_distiller(run, distiller, data, sample, merged, _blank(run, embedded, data))
    if distiller.settings.start_from_teachers:
        _require_like_teachers(distiller, [teacher.network.spec for teacher in teachers])
    return Rehearsal(teachers, feed, merger, embedded, distiller)


def load_merged(run: Run, data: ImageDataModule) -> MergedTeachers:
    merger: Merger = run.paper_jobs.stage(MERGER).build(_teachers(run), None)
    merger.merge.load_state_dict(run.artifact(MERGER).tensors())
    saved, train = [run.artifact(job).tensors(PREDICTIONS) for job in run.teachers], data.splits["train"]
    logits, bags = ([teacher[key] for teacher in saved] for key in ("train_logits", "bag"))
    return merger.source(
        len(data.outputs), out_of_bag_vote(logits, bags, torch.tensor(train.groups))[train.counted]
    )


def _embedded(run: Run) -> Network | None:
    spec = run.paper_jobs.probed_external
    return frozen_network(run, spec, run.student.external_pretrained) if spec else None


def _blank(run: Run, network: Network | None, data: ImageDataModule) -> StoredEmbeddings | None:
    return StoredEmbeddings.blank(network.widths, data, run.student.remixes) if network else None


def _external_source(
    run: Run, distiller: MetaDistiller, data: ImageDataModule, stored: StoredEmbeddings | None
) -> Source | None:
    if not (spec := distiller.settings.external_spec(data.image_size)):
        return None
    if stored and distiller.settings.external_once:
        return StoredExternal(stored.features, stored.probe)
    network = frozen_network(run, spec, distiller.settings.external_pretrained)
    return (
        External(network, distiller.settings.needs_external_maps, len(data.outputs), stored.probe)
        if stored
        else External(network)
    )


def _teachers(run: Run) -> Iterator[Network]:
    require(run.teachers, "teachers is 0, so there is nothing to merge.")
    return (run.artifact(job).network() for job in run.teachers)


def _build_teacher(run: Run, teacher: Teacher, data: ImageDataModule, job: Job) -> np.ndarray:
    labels, task_classes = task_labels(data.splits["train"], data.class_names, teacher.settings.tasks or ())
    teacher.commits = run.commits
    # All teachers start from the same weights, which keeps their channels aligned for the merger.
    with seeded(run.general.seed, "teacher"):
        teacher.build(len(data.outputs), data.image_size, job.bag, task_classes, None, data.task)
    return labels


def _build_merger(run: Run, merger: Merger, teachers: Iterable[Network], sample: Tensor) -> Merger:
    backbones = {run.teacher.backbone_of(job.bag) for job in run.teachers}
    require(
        len(backbones) == 1 or merger.settings.form == "projection",
        f"The channels of {' and '.join(sorted(backbones))} are not aligned. Set merger.form to projection.",
    )
    with seeded(run.general.seed, "merger"):
        return merger.build(teachers, sample)


def _build_distiller(
    run: Run,
    distiller: MetaDistiller,
    data: ImageDataModule,
    sample: Tensor,
    merged: MergedTeachers | None,
    stored: StoredEmbeddings | None,
) -> None:
    external, distiller.commits = _external_source(run, distiller, data, stored), run.commits
    with seeded(run.general.seed, "student"):
        distiller.build(len(data.outputs), data.image_size, sample, merged, None, external, data.task)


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
