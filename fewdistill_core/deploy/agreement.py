"""Whether an export, given image files as the manual says, answers as `predict` does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fewdistill_core.batches import to_images
from fewdistill_core.deploy.student import Student
from fewdistill_core.errors import require
from fewdistill_core.images.reading import Source, UnreadableImage, naming_failures

TOLERANCE = 1e-3  # in probability
LEAST_AGREEMENT = 0.99
_BATCH_SIZES = (1, 15)  # in turn, as a batch of one can take another path
_MADE_UP = 16


@dataclass(frozen=True)
class Agreement:
    images: int
    same_labels: int
    difference: float  # the largest, in probability
    are_real: bool

    def __str__(self) -> str:
        images = f"{self.images} real images" if self.are_real else f"{self.images} made-up pictures"
        return (
            f"On {images}, prepared as the manual says, {self.same_labels} get `predict`'s label, "
            f"and the probabilities are within {self.difference:.1e} of its own."
        )


@torch.no_grad()
def checked_agreement(
    student: Student, exported: Callable[[list[Image.Image]], Tensor], sources: Sequence[Source]
) -> Agreement:
    """`exported` gives probabilities for upright 8-bit RGB images. Without sources, some are made up."""
    real = _readable(student, sources)
    first = list(islice(real, 1))
    pictures = chain(first, real) if first else iter(_made_up())
    ours: list[Tensor] = []
    theirs = []
    while batch := list(islice(pictures, _BATCH_SIZES[len(ours) % 2])):
        ours.append(student(to_images(torch.tensor(np.stack([student.pixels(image) for image in batch])))))
        theirs.append(exported(batch))
    expected, found_probabilities = torch.cat(ours), torch.cat(theirs)
    difference = (expected - found_probabilities).abs().max().item()
    same = int((expected.argmax(1) == found_probabilities.argmax(1)).sum())
    require(
        difference <= TOLERANCE and same >= LEAST_AGREEMENT * len(expected),
        f"The export gives `predict`'s label for {same} of {len(expected)} images, and its probabilities "
        f"differ by up to {difference:.2g}, so nothing was written.",
    )
    return Agreement(len(expected), same, difference, are_real=bool(first))


def squared(image: Image.Image, steps: Mapping[str, Any]) -> Image.Image:
    """The manual's step, from the settings that an export carries."""
    size = (steps["image_size"],) * 2
    return image.resize(size) if steps["framing"] == "whole" else ImageOps.fit(image, size)


def _readable(student: Student, sources: Sequence[Source]) -> Iterator[Image.Image]:
    for source in sources:
        try:
            with naming_failures(source):
                image = student.reader.rgb(student.reader.picture(source))
        except UnreadableImage:
            continue
        yield image


def _made_up() -> list[Image.Image]:
    """Smooth with some grain: on white noise a network gives one saturated answer, which would hide errors."""
    random, images = np.random.default_rng(0), []
    for width, height in random.integers(40, 400, (_MADE_UP, 2)).tolist():
        smooth = Image.fromarray(random.integers(30, 226, (4, 4, 3), np.uint8)).resize((width, height))
        images.append(
            Image.fromarray(
                (np.asarray(smooth) + random.integers(-30, 30, (height, width, 3))).astype(np.uint8)
            )
        )
    return images
