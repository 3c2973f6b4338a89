"""A random forest on the pixels."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.runs.folder import Run
from fewdistill_core.images.sizes import side_of

NEEDS_TEACHERS = False
_TREES = 200
_LARGEST_SIDE = 32


def logits(run: Run, data: ImageDataModule) -> Tensor:
    def pixels(split: str) -> np.ndarray:
        side, batches = min(side_of(data.image_size), _LARGEST_SIDE), data.evaluation_batches(split)
        return torch.cat([F.adaptive_avg_pool2d(batch.images, side).flatten(1) for batch in batches]).numpy()

    forest = RandomForestClassifier(_TREES, random_state=data.seed).fit(
        pixels("train"), data.splits["train"].labels
    )
    return torch.from_numpy(forest.predict_proba(pixels("test"))).log()
