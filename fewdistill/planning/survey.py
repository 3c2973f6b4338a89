"""What the recipes need to know about the data. It looks at training images alone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import Entry, ImageDataModule
from fewdistill.settings.schema import Configured
from fewdistill_core.images.reading import UnreadableImage, naming_failures
from fewdistill_core.images.symmetry import LEAST_PER_CLASS, is_harmless, swaps_classes
from fewdistill_core.networks import Network, NetworkSpec, build_network

_JUDGED_SIZE = 64
_JUDGE = NetworkSpec("resnet18", 0, _JUDGED_SIZE)  # the one for which `is_harmless` has its thresholds
_JUDGED_IMAGES = 600
_JUDGED_PER_CLASS = (10, 24)
_MEASURED_IMAGES = 32
_BATCH = 64


@dataclass(frozen=True)
class Survey:
    labelled: int
    unlabelled: int
    side: int  # the median short side, in pixels


def surveyed_data(
    run: Configured, sizes: Sequence[int] = (), like: ImageDataModule | None = None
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
    return Survey(len(train), len(data.unlabelled), _median_side([image.entry for image in train.images]))


def listed_side(run: Configured) -> int:
    listed = run.new_data().list_images()
    return _median_side([entry for entry in listed if entry.split == "train"])


def _median_side(entries: list[Entry]) -> int:
    sides = []
    for entry in entries[:: max(1, len(entries) // _MEASURED_IMAGES)]:
        with suppress(UnreadableImage), naming_failures(entry.source):
            sides.append(entry.short_side())
    return round(median(sides or [0]))


class Orientation:
    """Which changes leave every label true. Judging them needs a download."""

    def __init__(self, data: ImageDataModule) -> None:
        train, classes = data.splits["train"], len(data.class_names)
        per_class = np.clip(_JUDGED_IMAGES // classes, *_JUDGED_PER_CLASS)
        chosen = train.first_of_each(range(classes), per_class)
        self.images, self.chosen = data.whole_images(_JUDGED_SIZE), chosen
        self.labels = torch.tensor(train.labels[chosen])

    def allows_mirroring(self) -> bool:
        return self._is_enough and is_harmless(self._plain, self._mirrored, self.labels)

    def allows_turning(self) -> bool:
        return self._allows(lambda images: images.rot90(1, (2, 3))) and self._allows(
            lambda images: images.flip(2, 3)
        )

    def tells_classes_apart(self) -> bool:
        """As it does arrows that point left or right."""
        return self._is_enough and swaps_classes(self._plain, self._mirrored, self.labels)

    @property
    def _is_enough(self) -> bool:
        return bool(self.labels.bincount().min() >= LEAST_PER_CLASS)

    @cached_property
    def _mirrored(self) -> list[Tensor]:
        return self._features(lambda images: images.flip(3))

    def _allows(self, change: Callable[[Tensor], Tensor]) -> bool:
        return self._is_enough and is_harmless(self._plain, self._features(change), self.labels)

    @cached_property
    def _network(self) -> Network:
        return build_network(_JUDGE, pretrained=True).eval()

    @cached_property
    def _plain(self) -> list[Tensor]:
        return self._features(lambda images: images)

    @torch.no_grad()
    def _features(self, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """What is in each quarter of a picture, which way its lines run, its parts, and what it shows."""
        batches = []
        for images in self.images.batches(self.chosen, _BATCH):
            maps = self._network(change(images)).maps[1:]
            batches.append(
                [F.adaptive_avg_pool2d(maps[0], 2).flatten(1), *(depth.mean((2, 3)) for depth in maps)]
            )
        return [torch.cat(kind) for kind in zip(*batches, strict=True)]
