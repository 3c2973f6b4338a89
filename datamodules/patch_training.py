"""Showing a network a split's images, to fit its head on patches."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from datamodules.splits import Split
from datamodules.whole_images import WholeImages
from fewdistill_core.errors import require
from fewdistill_core.fitting.patch_cues import fit_cues
from fewdistill_core.fitting.patch_fit import PatchFit
from fewdistill_core.fitting.thresholds import Goal
from fewdistill_core.images.sizes import images_at_once
from fewdistill_core.networks import Network, freeze
from fewdistill_core.networks.network import PatchNetwork
from fewdistill_core.networks.patches import PatchHead
from fewdistill_core.progress import shown_if_long

_MOST_VALUES = 4 * 10**7  # of the patches that are held in memory
_LEAST_PER_CLASS = 10  # that are held, however large they are
_LEAST_USUAL = 5


def require_enough_usual(split: Split) -> None:
    usual = len(np.unique(split.groups[split.task.is_usual(torch.tensor(split.labels)).numpy()]))
    require(
        usual >= _LEAST_USUAL,
        f"It needs {_LEAST_USUAL} or more good training images to learn what is normal. With each set of "
        "copies "
        f"and each group counted once, there are {usual}.",
    )


@torch.no_grad()
def fit_patch_head(
    network: Network, split: Split, images: WholeImages, goal: Goal
) -> tuple[np.ndarray, PatchFit]:
    """It returns the positions that were answered held out. `images` are the split's.

    Of many images, some teach the cues, and the others help to set the threshold.
    """
    head, device = cast(PatchHead, network.patch_head).cpu(), network.mean.device
    frozen = cast(PatchNetwork, freeze(network).to(device))

    def patches(positions: np.ndarray) -> Iterator[Tensor]:
        batches = (
            np.array_split(positions, math.ceil(len(positions) / images_at_once(images.size)))
            if len(positions)
            else []
        )
        return (
            frozen.patches(images.at(part).to(device)).cpu() for part in shown_if_long(batches, "patches", True)
        )

    classes = np.unique(split.labels)
    most = max(_LEAST_PER_CLASS * len(classes), _MOST_VALUES // head.usual.numel())
    per_class = next(
        n for n in range(most, 0, -1) if np.bincount(split.labels[split.counted]).clip(max=n).sum() <= most
    )
    taught = split.first_of_each(classes, per_class)
    examples = split.among(taught).examples(head.outputs)
    is_usual = split.task.is_usual(examples.classes)
    held = torch.cat([batch.half() for batch in patches(taught)])
    others = split.counted[~np.isin(split.groups[split.counted], split.groups[taught])]
    cues = [fit_cues(head, held, examples.classes, examples.groups, is_usual), *map(head.cues, patches(others))]
    positions = np.concatenate([taught, others])
    order = positions.argsort()
    fitted = split.task.on_cues(
        torch.cat(cues)[order], split.among(positions[order]).examples(head.outputs), goal
    )
    fitted.finish(head, held[is_usual])
    head.to(device)
    return positions[order], fitted
