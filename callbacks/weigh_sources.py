"""Before distilling, fit the external network's classifier and weigh it against the teachers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor

from callbacks.progress import progress_bar
from datamodules import ImageDataModule
from fewdistill_core.files import digest_of
from fewdistill_core.networks import Network
from fewdistill_core.sources.source import External
from fewdistill_core.sources.view_cache import ViewCache
from lightning_modules import MetaDistiller

log = logging.getLogger("fewdistill")
_NAMES = {"merged": "the teachers", "external": "the external network"}


class WeighSources(Callback):
    """
    Args:
        folders: Where the embeddings of whole images may be kept.
        data: The images.
        external_key: A hash of the external network's weights, if there is one.
        out_of_bag: The teachers' out-of-bag vote on the training images, if there are teachers.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        data: ImageDataModule,
        external_key: str | None,
        out_of_bag: Tensor | None,
    ) -> None:
        self.folders, self.data, self.external_key, self.out_of_bag = folders, data, external_key, out_of_bag

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        distiller = cast(MetaDistiller, pl_module)
        embeddings = self._embeddings(trainer, distiller) if distiller.needs_probe else None
        train = self.data.splits["train"]
        labels, groups, counted = map(torch.tensor, (train.labels, train.groups, train.counted))
        distiller.weigh(labels, embeddings, self.out_of_bag, groups, counted)
        if not trainer.is_global_zero:
            return
        if distiller.probe and (depths := distiller.probe.depths) > 1:
            log.info("The external network tells these classes apart best with its last %d depths.", depths)
        weighing = distiller.guidance.weighing
        for name, accuracy in weighing.accuracy.items():
            trust = weighing.trust[name]
            outcome = f"trust {trust:.2f}" if trust else "left out, as the other source does as well alone"
            log.info(
                "Held out, %s: %.1f%% right, as a mean over the classes; %s.",
                _NAMES[name],
                100 * accuracy,
                outcome,
            )

    def _embeddings(self, trainer: Trainer, distiller: MetaDistiller) -> Tensor:
        data, once, dtype = self.data, distiller.external_once, distiller.compute_dtype
        source = External(cast(Network, distiller.external_network), with_maps=False)
        count = len(data.splits["train"]) + once * (len(data.unlabelled) + distiller.remixes)
        # A network that runs on every batch gets the student's pixels, so its classifier must too.
        size = source.network.image_size if once else data.image_size
        unlabelled = data.unlabelled_fingerprint if once else None
        oriented = (data.augmentation.flip, data.augmentation.rotate)
        remixes = (distiller.remixes, *oriented) if once and distiller.remixes else None
        key = digest_of(
            self.external_key, data.fingerprint, unlabelled, remixes, size, data.seed, str(dtype), data.look
        )
        cache = ViewCache.among(self.folders, f"embeddings-{key}", source, count, dtype, views=1)
        cache.open(0, _with_progress(trainer, data.whole_images(size, once), count))
        return cache.read(0, np.arange(count), torch.device("cpu")).logits.float()


def _with_progress(trainer: Trainer, batches: Iterable[Tensor], count: int) -> Iterator[Tensor]:
    with progress_bar(trainer, "embeddings", count) as bar:
        for images in batches:
            yield images.to(trainer.strategy.root_device)
            bar.update(len(images))
            if trainer.received_sigterm:
                raise SIGTERMException
