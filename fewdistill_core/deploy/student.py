"""A trained student, ready to predict. It needs its own folder and nothing else."""

import os
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from fewdistill_core.artifacts import Artifact, student_artifact
from fewdistill_core.batches import to_images
from fewdistill_core.deploy.familiarity import FAMILIARITY, Familiarity
from fewdistill_core.deploy.predictor import BATCH, Answer, Answered, OnUnreadable, Predictor, in_threads
from fewdistill_core.errors import require
from fewdistill_core.images.augment import centre_of
from fewdistill_core.images.reading import Source
from fewdistill_core.tasks import task_named

_HEAT_MAP_SIDE = 448

_DECODERS = 4


class Student(Predictor, nn.Module):
    """Maps (B, 3, size, size) RGB values from 0 to 1 to calibrated class probabilities."""

    def __init__(self, artifact: Artifact) -> None:
        nn.Module.__init__(self)
        Predictor.__init__(self, artifact.manifest)
        self.artifact, self.network = artifact, artifact.network()
        self.task = task_named(artifact.manifest["task"])
        self.temperature: float = self.manifest["temperature"]
        has_it = FAMILIARITY in self.manifest["files"]
        self.familiarity = Familiarity(artifact.tensors(FAMILIARITY)) if has_it else None
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.judged(centre_of(images, self.centre_crop))[0]

    def inputs(self, pixels: np.ndarray) -> Tensor:
        """What the network sees of (B, size, size, 3) bytes."""
        return centre_of(to_images(torch.from_numpy(pixels).to(self.network.mean.device)), self.centre_crop)

    def decided(self, logits: Tensor) -> Tensor:
        return self.task.decide(logits / self.temperature)

    def require_classes(self, what: str) -> None:
        require(self.task.has_classes, f"{what} needs a student whose outputs are classes.")

    def judged(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """The probabilities and, if it can tell, whether each image is familiar."""
        if not self.familiarity:
            return (self.decided(self.network.classify(inputs)),)
        outputs = self.network(inputs)
        return self.decided(outputs.logits), self.familiarity(inputs, outputs.maps)

    def answered(self, inputs: Iterator[Source], on_unreadable: OnUnreadable = None) -> Answered:
        decoded = in_threads(self.pixels, inputs, _DECODERS, on_unreadable)
        while batch := list(islice(decoded, BATCH)):
            with torch.inference_mode():
                outputs, *familiar = self.judged(self.inputs(np.stack([pixels for _, pixels in batch])))
            for at, (image, pixels) in enumerate(batch):
                yield (
                    image,
                    Answer(pixels, outputs[at].cpu().numpy(), bool(familiar[0][at]) if familiar else None),
                )

    def _heat_map(self, image: Source, pixels: np.ndarray, answer: int) -> Image.Image:
        """On the part of the picture that the student sees, in its own proportions."""
        from fewdistill_core.deploy.heat_maps import heat_maps, painted  # matplotlib is slow to import

        images = self.inputs(pixels[None].copy())
        (heat,) = heat_maps(self.network, images, torch.tensor([answer], device=images.device))
        picture = self.reader.rgb(self.reader.picture(image, _HEAT_MAP_SIDE))
        size = picture.size if self.reader.framing == "whole" else (min(picture.size),) * 2
        width, height = (max(1, round(side * _HEAT_MAP_SIDE / max(size))) for side in size)
        return painted(ImageOps.fit(picture, (width, height), bleed=(1 - self.centre_crop) / 2), heat)


def load_student(folder: str | os.PathLike[str]) -> Student:
    """Load from a run's folder, or from its `student` folder wherever that has been copied."""
    return Student(student_artifact(folder))
