"""What the distiller needs before its first step: its sources weighed, and their views recorded."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from datamodules import ImageDataModule
from datamodules.loaders import TrainingBatches
from fewdistill.runs.results import SOURCE_TITLES
from fewdistill_core.files import digest_of
from fewdistill_core.progress import progress_bar
from fewdistill_core.sources import Source
from fewdistill_core.sources.source import fingerprint
from fewdistill_core.sources.view_cache import ViewCache
from lightning_modules import MetaDistiller

log = logging.getLogger("fewdistill")
_LAYOUT_VERSION = 2


def prepare_sources(
    student: MetaDistiller, data: ImageDataModule, caches: Sequence[Path], corrected_labels: Tensor | None
) -> None:
    """Weigh the sources, hand the student any corrected labels, and record the views."""
    student.weigh(data.training_set(corrected_labels))
    weighing = student.guidance.weighing
    for name, accuracy in weighing.accuracy.items() if student.trainer.is_global_zero else ():
        title, trust = SOURCE_TITLES.get(name, name), weighing.trust[name]
        outcome = f"its weight is {trust:.2f}" if trust else "it adds nothing, and is left out"
        log.info(
            "Held out, the %s: %.1f%% right, as a mean over the classes; %s.", title, 100 * accuracy, outcome
        )
    if corrected_labels is not None:
        student.corrected_labels = torch.zeros(len(data.splits["train"]) + 1, len(data.outputs))
        student.corrected_labels[data.splits["train"].counted] = corrected_labels
    student.prepare_sources()
    record_views(student, data, caches)


def record_views(distiller: MetaDistiller, data: ImageDataModule, folders: Sequence[Path]) -> None:
    """Store what the sources give on the fixed views, in the first of `folders` that can be written."""
    trainer, batches = distiller.trainer, data.train_dataloader()
    wanted = min(
        batches.feed.views, distiller.epochs or max(1, math.ceil((distiller.steps or 0) / len(batches)))
    )
    live = [
        source for source in map(distiller.sources.get, distiller.guidance.sources) if source and source.is_live
    ]
    if not wanted or not live or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    sizes = len(batches.examples.members), distiller.compute_dtype, wanted
    caches = {
        each.name: ViewCache.among(folders, _name(each, distiller, data, batches), each, *sizes)
        for each in live
    }
    views = min(wanted, _affordable_views(list(caches.values()), distiller.settings.cache_gb))
    if views < wanted and trainer.is_global_zero:
        log.info(
            "%d of %d views fit in meta_distiller.cache_gb (%g); the others are computed live.",
            *(views, wanted, distiller.settings.cache_gb),
        )
    with progress_bar("views", views, trainer.is_global_zero) as bar:
        for turn in range(views):
            view = (turn + trainer.global_rank) % views  # ranks start on different views
            for cache in caches.values():
                cache.open(view, batches.images_of_view(view))
            bar.update()
    distiller.caches = caches


def _name(source: Source, distiller: MetaDistiller, data: ImageDataModule, batches: TrainingBatches) -> str:
    key = digest_of(
        _LAYOUT_VERSION,
        fingerprint(source),
        digest_of(data.fingerprint, data.unlabelled_fingerprint, data.look),
        batches.seed,
        batches.feed.stream,
        distiller.settings.remixes,
        asdict(batches.augmentation),
        str(distiller.compute_dtype),
        source.shapes,
    )
    return f"{source.name}-{key}"


def _affordable_views(caches: Sequence[ViewCache], budget_gb: float) -> int:
    """Records made under other settings count against the budget too."""
    current = {cache.folder for cache in caches}
    files = (file for parent in {folder.parent for folder in current} for file in parent.glob("*/view-*.bin"))
    taken = sum(file.stat().st_size for file in files if file.parent not in current)
    recorded = next(view for view in itertools.count() if not all(c.is_recorded(view) for c in caches))
    return max(recorded, int((budget_gb * 1e9 - taken) // sum(cache.view_bytes for cache in caches)))
