"""Store the distiller's sources and its student's frozen layers on the fixed views, within a disk budget."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import cast

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException

from datamodules.loaders import TrainingBatches
from fewdistill_core.files import digest_of
from fewdistill_core.progress import progress_bar
from fewdistill_core.sources import Source
from fewdistill_core.sources.frozen_layers import FrozenLayers
from fewdistill_core.sources.source import fingerprint
from fewdistill_core.sources.view_cache import ViewCache
from lightning_modules import MetaDistiller

log = logging.getLogger("fewdistill")
_LAYOUT_VERSION = 2


class RecordViews(Callback):
    """
    Args:
        folders: Where records may be. New ones go to the first that can be written.
        data_fingerprint: Of the images.
    """

    def __init__(self, folders: Sequence[Path], data_fingerprint: str) -> None:
        self.folders, self.data_fingerprint = folders, data_fingerprint

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        distiller, batches = cast(MetaDistiller, pl_module), cast(TrainingBatches, trainer.train_dataloader)
        wanted = min(batches.views, math.ceil(trainer.estimated_stepping_batches / len(batches)))
        live = [
            source
            for source in map(distiller.sources.get, distiller.guidance.sources)
            if source and source.is_live
        ]
        if cut := distiller.learner.cut:
            live.append(frozen := FrozenLayers(cut))
            frozen.prepare(distiller.device, distiller.compute_dtype, torch.empty(0))
        if not wanted or not live:
            return
        caches = {source.name: self._cache(source, distiller, batches, wanted) for source in live}
        views = min(wanted, self._affordable_views(list(caches.values()), distiller.cache_gb))
        if views < wanted and trainer.is_global_zero:
            log.info(
                "%d of %d views fit in meta_distiller.cache_gb (%g); the others are computed live.",
                *(views, wanted, distiller.cache_gb),
            )
        with progress_bar("views", views, trainer.is_global_zero) as bar:
            for turn in range(views):
                view = (turn + trainer.global_rank) % views  # ranks start on different views
                for cache in caches.values():
                    cache.open(view, batches.images_of_view(view))
                bar.update()
                if trainer.received_sigterm:
                    raise SIGTERMException
        distiller.caches, batches.imageless_views = caches, views if cut else 0

    def _cache(
        self, source: Source, distiller: MetaDistiller, batches: TrainingBatches, views: int
    ) -> ViewCache:
        dtype = distiller.compute_dtype
        key = digest_of(
            _LAYOUT_VERSION,
            fingerprint(source),
            self.data_fingerprint,
            batches.seed,
            batches.stream,
            distiller.remixes,
            asdict(batches.augmentation),
            str(dtype),
            source.shapes,
            *[True] * batches.starts_plain,
        )
        return ViewCache.among(
            self.folders, f"{source.name}-{key}", source, len(batches.examples.members), dtype, views
        )

    @staticmethod
    def _affordable_views(caches: Sequence[ViewCache], budget_gb: float) -> int:
        """Records made under other settings count against the budget too."""
        own = {cache.folder for cache in caches}
        files = (file for parent in {folder.parent for folder in own} for file in parent.glob("*/view-*.bin"))
        taken = sum(file.stat().st_size for file in files if file.parent not in own)
        recorded = next(view for view in itertools.count() if not all(c.is_recorded(view) for c in caches))
        return max(recorded, int((budget_gb * 1e9 - taken) // sum(cache.view_bytes for cache in caches)))
