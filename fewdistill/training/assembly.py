"""Give each stage its networks and its data, from the artifacts before it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from callbacks import SaveMerger, SaveStudent, SaveTeacher
from callbacks.passing_on import Budget, Fallback
from callbacks.save_artifact import SaveArtifact
from datamodules import ImageDataModule
from datamodules.feed import Feed
from datamodules.tasks import task_labels
from fewdistill.planning.inputs import as_reason
from fewdistill.planning.students import Candidate
from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import EMBEDDINGS, MERGER, STUDENT, Job
from fewdistill.runs.results import boosting
from fewdistill.training.embedding import frozen_network
from fewdistill.training.heads import Heads, StoredNetworks
from fewdistill_core.artifacts import PREDICTIONS
from fewdistill_core.errors import require
from fewdistill_core.fitting.fit import is_worth_self_training
from fewdistill_core.networks import Network, NetworkSpec
from fewdistill_core.scores import left_out, out_of_bag_vote
from fewdistill_core.seeding import seeded
from fewdistill_core.sources import External, MergedTeachers, Source, StoredExternal
from fewdistill_core.sources.heads import MergedHeads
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
    embedded: list[Network]
    distiller: MetaDistiller


def assemble(run: Run, job: Job, stage: Any, data: ImageDataModule) -> tuple[SaveArtifact, Tensor | None]:
    """Build `stage` in place. Return what saves it, and its teachers' corrected labels, if any."""
    folder, provenance = run.folder / job.name, run.provenance(job, data)
    stored = _stored_networks(run, data) if run.needs_embeddings(job) else None
    heads = Heads(run, stored, data) if stored and run.teachers_networks else None
    if job == MERGER:
        _build_merger(run, stage, _teachers(run, heads), (heads or data).sample())
        data.feed = Feed("merger", unlabelled=True, vectors=heads.by_store_row() if heads else None)
        return SaveMerger(folder, data, provenance), None
    if job == STUDENT:
        teachers = [run.artifact(earlier) for earlier in run.inputs(job) if earlier != MERGER]
        merged = load_merged(run, data, heads) if teachers else None
        _build_distiller(run, stage, data, data.sample(), merged, stored)
        if stage.start_from_teachers:
            _require_like_teachers(stage, [NetworkSpec(**t.manifest["architecture"]) for t in teachers])
            stage.network.body.load_state_dict(mean_state(teacher.tensors() for teacher in teachers))
        data.feed = feed_of(stage, data)
        reasons = [as_reason(Candidate(**run.plan.over_budget), run.general)] if run.plan.over_budget else []
        return SaveStudent(
            folder, data, provenance, reasons, _fallback(run, stored)
        ), stored.beliefs if stored else None
    if heads and stage.takes_all(job.bag):
        data.feed = Feed(f"teacher {job.bag}", vectors=heads.by_store_row())
        data.feed.labels = _build_teacher(run, stage, data, job, heads)
        return SaveTeacher(folder, data, provenance, heads.fit_to_all(stage.network, job)), None
    earlier = [run.artifact(teacher) for teacher in run.inputs(job)]
    data.use_bag(job.bag, stage.bag_size, boosting(earlier)[0] if earlier else None)
    data.feed.labels = _build_teacher(run, stage, data, job, heads)
    if heads and data.feed.bag is not None:
        heads.fit(stage.network, job, data.feed.bag)
        data.feed.vectors = heads.by_store_row()
    return SaveTeacher(folder, data, provenance), None


def feed_of(distiller: MetaDistiller, data: ImageDataModule) -> Feed:
    has_pile = is_worth_self_training(len(data.unlabelled), len(data.splits["train"].counted))
    has_views = distiller.learner.cut or any(source.is_live for source in distiller.sources.values())
    return Feed(
        views=distiller.views if has_views else 0,
        unlabelled=bool(distiller.sources) or (distiller.self_trains_alone and has_pile),
        remixes=distiller.remixes,
        starts_plain=distiller.start_from_probe,
    )


def rehearse(run: Run, data: ImageDataModule) -> Rehearsal | None:
    """Build every network that is still to be trained, so that a bad name or shape stops the run at once."""
    if run.is_done(STUDENT):
        return None
    _require_suited_to_task(run, data)
    embedded = [frozen_network(run, *network) for network in run.embedded_networks]
    stored = StoredNetworks.blank(embedded, data, run.student.remixes)
    heads = Heads(run, stored, data) if run.teachers_networks else None
    teachers, feed, merger, merged = [], Feed(vectors=heads.by_store_row() if heads else None), None, None
    distiller, sample = run.stage(STUDENT), data.sample()[:_REHEARSAL_SAMPLE]
    if MERGER in run.jobs:
        for job in run.teachers[: len(run.stage(run.teachers[0]).backbones)]:
            feed.labels = _build_teacher(run, teacher := run.stage(job), data, job, heads)
            teachers.append(teacher)
        networks = (teachers[job.bag % len(teachers)].network for job in run.teachers)
        merger = _build_merger(run, run.stage(MERGER), networks, heads.sample() if heads else sample)
        merged = merger.source(len(data.outputs))
        if heads and isinstance(merged, MergedHeads):
            merged.vectors = heads.vectors
    _build_distiller(run, distiller, data, sample, merged, stored)
    if distiller.start_from_teachers:
        _require_like_teachers(distiller, [teacher.network.spec for teacher in teachers])
    return Rehearsal(teachers, feed, merger, embedded, distiller)


def load_merged(run: Run, data: ImageDataModule, heads: Heads | None = None) -> MergedTeachers:
    merger: Merger = run.stage(MERGER).build(_teachers(run, heads), None)
    merger.merge.load_state_dict(run.artifact(MERGER).tensors())
    saved, train = [run.artifact(job).tensors(PREDICTIONS) for job in run.teachers], data.splits["train"]
    logits, bags = ([teacher[key] for teacher in saved] for key in ("train_logits", "bag"))
    groups = torch.tensor(train.groups)
    merged = merger.source(len(data.outputs), out_of_bag_vote(logits, bags, groups)[train.counted])
    if heads and isinstance(merged, MergedHeads):
        merged.vectors, counted = heads.vectors, torch.tensor(train.counted)
        merged.is_probe = _are_probes(run)
        is_unseen, training = left_out(bags, groups)[:, counted], data.training_set(heads.stored.beliefs)
        merged.learn_says(torch.stack(logits)[:, counted], is_unseen, training)
    return merged


def _fallback(run: Run, stored: StoredNetworks | None) -> Fallback | None:
    if not (stored and run.probes_external and run.student.external_once and run.student.start_from_probe):
        return None
    general, network = run.general, partial(frozen_network, run, *run.embedded_networks[0])
    budget = Budget(general.mean_ms, general.max_ms, general.max_mb) if general.mean_ms else None
    return Fallback(stored.probes[0], stored.features[0], network, budget)


def _are_probes(run: Run) -> bool:
    teacher = run.teacher
    return all(teacher.takes_all(job.bag) and not teacher.takes_steps for job in run.teachers)


def _require_suited_to_task(run: Run, data: ImageDataModule) -> None:
    student = run.student
    is_plain = student.start_from_probe and not (student.beta or student.gamma or student.weigh_images)
    require(
        data.task.has_classes
        or (is_plain and _are_probes(run) and (student.external_once or not student.external)),
        f"The paper's bags, maps and meta-networks need classes, so the task {data.selection.task} takes only "
        "the default recipe on frozen networks.",
    )


def _stored_networks(run: Run, data: ImageDataModule) -> StoredNetworks:
    """A finished student may outlive its embeddings; it is only evaluated, and needs just their shapes."""
    if run.is_done(EMBEDDINGS):
        return StoredNetworks.of(run)
    networks = [frozen_network(run, *network) for network in run.embedded_networks]
    return StoredNetworks.blank(networks, data, run.student.remixes)


def _external_source(
    run: Run, distiller: MetaDistiller, data: ImageDataModule, stored: StoredNetworks | None
) -> Source | None:
    if not (spec := distiller.external_spec(data.image_size)):
        return None
    if stored and distiller.needs_probe and distiller.external_once:
        return StoredExternal(str(stored.specs[0]), stored.features[0], stored.probes[0])
    network = frozen_network(run, spec, distiller.external_pretrained)
    if not stored or not distiller.needs_probe:
        return External(network)
    return External(network, distiller.needs_external, len(data.outputs), stored.probes[0])


def _teachers(run: Run, heads: Heads | None) -> Iterator[Network]:
    require(run.teachers, "teachers is 0, so there is nothing to merge.")
    for job in run.teachers:
        artifact = run.artifact(job)
        yield artifact.network(heads.head(job, artifact.manifest["architecture"]["outputs"]) if heads else None)


def _build_teacher(
    run: Run, teacher: Teacher, data: ImageDataModule, job: Job, heads: Heads | None
) -> np.ndarray:
    labels, task_classes = task_labels(data.splits["train"], data.class_names, teacher.tasks)
    teacher.commits = run.commits
    # All teachers start from the same weights, which keeps their channels aligned for the merger.
    with seeded(run.general.seed, "teacher"):
        head = heads.head(job, len(data.outputs) + sum(task_classes)) if heads else None
        teacher.build(len(data.outputs), data.image_size, job.bag, task_classes, head, data.task)
    return labels


def _build_merger(run: Run, merger: Merger, teachers: Iterable[Network], sample: Tensor) -> Merger:
    backbones = {run.stage(job).backbone_of(job.bag) for job in run.teachers}
    require(
        len(backbones) == 1 or merger.form == "projection",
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
    stored: StoredNetworks | None,
) -> None:
    external, distiller.commits = _external_source(run, distiller, data, stored), run.commits
    with seeded(run.general.seed, "student"):
        distiller.build(len(data.outputs), data.image_size, sample, merged, None, external, data.task)


def _require_like_teachers(distiller: MetaDistiller, teachers: Sequence[NetworkSpec | None]) -> None:
    shapes = [
        spec and (spec.name, spec.outputs, spec.image_size, spec.args, spec.reads_depths)
        for spec in (distiller.network.spec, *teachers)
    ]
    require(
        teachers and all(shape == shapes[0] for shape in shapes),
        "meta_distiller.start_from_teachers needs teachers with the student's backbone and backbone_args, and "
        "with no further tasks. Set it to false, or change those.",
    )
