"""A trained student, ready to predict. It needs its own folder and nothing else."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from fewdistill_core.artifacts import Artifact, student_artifact
from fewdistill_core.batches import to_images
from fewdistill_core.deploy.familiarity import FAMILIARITY, Familiarity
from fewdistill_core.errors import require
from fewdistill_core.images.augment import centre_of
from fewdistill_core.images.finding import is_image_name, walk_files
from fewdistill_core.images.reading import Reader, Source, UnreadableImage

ImageInput = str | os.PathLike[str] | Image.Image
Ranking = tuple[tuple[str, float], ...]
_HEAT_MAP_SIDE = 448
_BATCH = 32
_DECODERS = 4


@dataclass(frozen=True)
class Prediction:
    """`top` holds (label, confidence), the likeliest first. `path` is None for an image given in memory.

    `familiar` is false for an image unlike the training images, and None from a student of format version 1.
    """

    path: Path | None
    top: Ranking
    familiar: bool | None = None
    heat_map: Image.Image | None = None

    @property
    def label(self) -> str:
        return self.top[0][0]

    @property
    def confidence(self) -> float:
        return self.top[0][1]


class Student(nn.Module):
    """Maps (B, 3, size, size) RGB values from 0 to 1 to calibrated class probabilities."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__()
        self.manifest = artifact.manifest
        self.network = artifact.network()
        self.classes: list[str] = self.manifest["classes"]
        self.image_size: int = self.manifest["preprocessing"]["image_size"]
        self.centre_crop: float = self.manifest["preprocessing"]["centre_crop"]
        self.reader = Reader(**{key.name: self.manifest["preprocessing"][key.name] for key in fields(Reader)})
        self.temperature: float = self.manifest["temperature"]
        has_it = FAMILIARITY in self.manifest["files"]
        self.familiarity = Familiarity(artifact.tensors(FAMILIARITY)) if has_it else None
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return (self.network.classify(centre_of(images, self.centre_crop)) / self.temperature).softmax(1)

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        top_k: int = 1,
        on_unreadable: Callable[[UnreadableImage], None] | None = None,
        heat_maps: bool = False,
    ) -> Iterator[Prediction]:
        """Classify files, folder trees or Pillow images, a batch at a time.

        An unreadable file raises, unless `on_unreadable` is there to be told of it. `heat_maps` adds
        to each prediction the picture with the places that spoke for its label lit up.
        """
        require(top_k >= 1, f"top_k is {top_k}; it must be 1 or more.")
        inputs = _expand([images] if isinstance(images, str | os.PathLike | Image.Image) else images)
        with ThreadPoolExecutor(_DECODERS) as pool:
            while chunk := list(islice(inputs, _BATCH)):
                read, pixels = [], []
                for image, decoding in [(image, pool.submit(self.pixels, image)) for image in chunk]:
                    try:
                        pixels.append(decoding.result())
                        read.append(image)
                    except UnreadableImage as error:
                        if on_unreadable is None:
                            raise
                        on_unreadable(error)
                for at, (top, familiar) in enumerate(self._rank(np.stack(pixels), top_k) if pixels else ()):
                    heat = self._heat_map(read[at], pixels[at], top[0][0]) if heat_maps else None
                    yield Prediction(path if isinstance(path := read[at], Path) else None, top, familiar, heat)

    def pixels(self, image: str | os.PathLike[str] | Image.Image) -> np.ndarray:
        """(size, size, 3) bytes: the image as the student and its exports take it, before dividing by 255."""
        return self.reader.pixels(image if isinstance(image, Image.Image) else Path(image), self.image_size)

    def inputs(self, pixels: np.ndarray) -> Tensor:
        """What the network sees of (B, size, size, 3) bytes."""
        return centre_of(to_images(torch.from_numpy(pixels).to(self.network.mean.device)), self.centre_crop)

    @torch.inference_mode()
    def _rank(self, pixels: np.ndarray, top_k: int) -> list[tuple[Ranking, bool | None]]:
        images = self.inputs(pixels)
        if self.familiarity:
            found = self.network(images)
            logits, familiar = found.logits, self.familiarity(images, found.maps).tolist()
        else:
            logits, familiar = self.network.classify(images), [None] * len(images)
        best = (logits / self.temperature).softmax(1).topk(min(top_k, len(self.classes)))
        return [
            (tuple((self.classes[index], value) for index, value in zip(indices, values, strict=True)), own)
            for indices, values, own in zip(best.indices.tolist(), best.values.tolist(), familiar, strict=True)
        ]

    def _heat_map(self, image: Source, pixels: np.ndarray, label: str) -> Image.Image:
        """On the part of the picture that the student sees, in its own proportions."""
        from fewdistill_core.deploy.heat_maps import heat_maps, painted  # matplotlib is slow to import

        images = self.inputs(pixels[None])
        (heat,) = heat_maps(
            self.network, images, torch.tensor([self.classes.index(label)], device=images.device)
        )
        picture = self.reader.rgb(self.reader.picture(image))
        size = picture.size if self.reader.framing == "whole" else (min(picture.size),) * 2
        shown = [max(1, round(side * _HEAT_MAP_SIDE / max(size))) for side in size]
        bleed = (1 - self.centre_crop) / 2
        return painted(ImageOps.fit(picture, (shown[0], shown[1]), bleed=bleed), heat)


def load_student(folder: str | os.PathLike[str]) -> Student:
    """Load from a run's folder, or from its `student` folder wherever that has been copied."""
    return Student(student_artifact(folder))


def _expand(inputs: Iterable[ImageInput]) -> Iterator[Path | Image.Image]:
    for image in inputs:
        if isinstance(image, Image.Image):
            yield image
        elif (path := Path(image).expanduser()).is_dir():
            yield from filter(is_image_name, walk_files(path))
        else:
            yield path
