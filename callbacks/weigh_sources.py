"""Before distilling, fit the external network's classifier and weigh it against the teachers."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor

from callbacks.progress import progress_bar
from datamodules import ImageDataModule
from datamodules.loaders import Examples, TrainingBatches
from fewdistill_core.files import digest_of
from fewdistill_core.sources import External
from fewdistill_core.view_cache import ViewCache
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
        distiller.weigh(torch.from_numpy(self.data.splits["train"].labels), embeddings, self.out_of_bag)
        for name, accuracy in distiller.weighing.accuracy.items() if trainer.is_global_zero else ():
            trust = distiller.weighing.trust[name]
            log.info("Held out, %s: %.1f%% right; trust %.2f.", _NAMES[name], 100 * accuracy, trust)

    def _embeddings(self, trainer: Trainer, distiller: MetaDistiller) -> Tensor:
        examples = cast(TrainingBatches, trainer.train_dataloader).examples
        count = len(examples.rows) if distiller.external_once else len(self.data.splits["train"])
        source, dtype = (
            External(cast(External, distiller.sources["external"]).network, False),
            distiller.compute_dtype,
        )
        unlabelled = self.data.unlabelled_fingerprint if distiller.external_once else None
        key = digest_of(self.external_key, self.data.fingerprint, unlabelled, self.data.seed, str(dtype))
        cache = ViewCache.among(self.folders, f"embeddings-{key}", source, count, dtype, views=1)
        cache.open(0, _whole_images(trainer, examples, count))
        return cache.read(0, np.arange(count), torch.device("cpu")).logits.float()


def _whole_images(trainer: Trainer, examples: Examples, count: int) -> Iterator[Tensor]:
    starts = range(0, count, examples.batch_size)
    with progress_bar(trainer, "embeddings", len(starts)) as bar:
        for start in starts:
            yield examples.batch(np.arange(start, min(count, start + examples.batch_size))).images
            bar.update()
            if trainer.received_sigterm:
                raise SIGTERMException
