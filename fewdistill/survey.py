"""What the default recipe needs to know about the data. It looks at training images alone."""

from dataclasses import dataclass
from statistics import median

import numpy as np
import torch

from datamodules import ImageDataModule
from datamodules.splits import Split
from fewdistill.overrides import Settings, merged
from fewdistill.schema import instantiate
from fewdistill_core.batches import to_images
from fewdistill_core.networks import Architecture, build_network
from fewdistill_core.symmetry import asymmetry

# Mirrored photos and turned satellite pictures score within 0.03 of 0; mirrored digits and turned photos, above
# 0.08. That was measured with this network at this size, on five images or more per class.
_JUDGE = Architecture("resnet18", 0, 64)
_ASYMMETRIC = 0.05
_LEAST_PAIRS = 40
_JUDGED_IMAGES = 192
_MEASURED_IMAGES = 32


@dataclass(frozen=True)
class Survey:
    labelled: int
    unlabelled: int
    side: int  # the median short side, in pixels
    has_sides: bool | None = None  # mirroring shows; None where it was not judged
    has_way_up: bool | None = None


def survey(settings: Settings) -> Survey:
    """Orientation is judged only for a pretrained student, as it needs a download."""
    data: ImageDataModule = instantiate(
        "data", merged(settings["data"], {"image_size": _JUDGE.image_size}), seed=settings["seed"]
    )
    data.load()
    train = data.splits["train"]
    measured = train.images[:: max(1, len(train) // _MEASURED_IMAGES)]
    side = round(median(image.entry.short_side() for image in measured))
    orientation = _orientation(data.store.pixels, train) if settings["meta_distiller"]["pretrained"] else ()
    return Survey(len(train), len(data.unlabelled), side, *orientation)


@torch.no_grad()
def _orientation(pixels: np.ndarray, train: Split) -> tuple[bool, ...]:
    classes = np.unique(train.labels)
    per_class = max(8, _JUDGED_IMAGES // len(classes))
    groups = [np.flatnonzero(train.labels == label)[:per_class] for label in classes]
    chosen = np.concatenate([group for group in groups if len(group) > 1] or groups)[:_JUDGED_IMAGES]
    sizes = np.bincount(train.labels[chosen])
    if (sizes * (sizes - 1) // 2).sum() < _LEAST_PAIRS:
        return ()
    images, labels = to_images(torch.tensor(pixels[train.rows[chosen]])), torch.tensor(train.labels[chosen])
    embed = build_network(_JUDGE, pretrained=True).eval().classify
    plain, changes = embed(images), (images.flip(3), images.rot90(1, (2, 3)))
    return tuple(asymmetry(plain, embed(changed), labels) > _ASYMMETRIC for changed in changes)
