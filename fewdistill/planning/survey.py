"""What the recipes need to know about the data. It looks at training images alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill.settings.schema import Configured
from fewdistill_core.images.sizes import Size
from fewdistill_core.images.symmetry import LEAST_PER_CLASS, is_harmless
from fewdistill_core.networks import NetworkSpec, build_network

_JUDGED_SIZE = 64
_JUDGE = NetworkSpec("resnet18", 0, _JUDGED_SIZE)  # the one for which `is_harmless` has its thresholds
_JUDGED_IMAGES = 600
_JUDGED_PER_CLASS = (10, 24)
_BATCH = 64
_CHANGES: dict[str, list[Callable[[Tensor], Tensor]]] = {
    "flip": [lambda images: images.flip(3)],
    "rotate": [lambda images: images.rot90(1, (2, 3)), lambda images: images.flip(2, 3)],
}


@dataclass(frozen=True)
class Survey:
    labelled: int
    unlabelled: int
    side: int  # the median short side, in pixels


def surveyed_data(
    run: Configured, sizes: Sequence[Size] = (), like: ImageDataModule | None = None
) -> ImageDataModule:
    data = run.new_data()
    data.load(further_sizes=[_JUDGED_SIZE, *embedded_sizes(run), *sizes], like=like)
    return data


def embedded_sizes(run: Configured) -> list[int]:
    """At which the external network sees whole images, where the settings say."""
    student = run.student
    size = student.external_size
    return [size] if student.external and student.external_once and isinstance(size, int) else []


def survey(data: ImageDataModule) -> Survey:
    train = data.splits["train"]
    side = round(median(min(image.size) for image in train.images))
    return Survey(len(train), len(data.unlabelled), side)


@torch.no_grad()
def harmless_changes(data: ImageDataModule, keys: Sequence[str]) -> dict[str, bool]:
    """Whether `flip` and `rotate` leave every label true. Judging them needs a download."""
    train, classes = data.splits["train"], len(data.class_names)
    chosen = train.first_of_each(range(classes), np.clip(_JUDGED_IMAGES // classes, *_JUDGED_PER_CLASS))
    labels = torch.tensor(train.labels[chosen])
    if not keys or labels.bincount().min() < LEAST_PER_CLASS:
        return dict.fromkeys(keys, False)
    network = build_network(_JUDGE, pretrained=True).eval()

    def features(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """What is in each quarter of a picture, which way its lines run, its parts, and what it shows."""
        batches = []
        for images in data.whole_images(_JUDGED_SIZE).batches(chosen, _BATCH):
            maps = network(change(images)).maps[1:]
            batches.append(
                [F.adaptive_avg_pool2d(maps[0], 2).flatten(1), *(depth.mean((2, 3)) for depth in maps)]
            )
        return [torch.cat(kind) for kind in zip(*batches, strict=True)]

    plain = features(lambda images: images)
    return {key: all(is_harmless(plain, features(change), labels) for change in _CHANGES[key]) for key in keys}
