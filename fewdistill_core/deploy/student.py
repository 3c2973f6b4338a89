"""A trained student, ready to predict. It needs its own folder and nothing else."""

import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from fewdistill_core.artifacts import SECOND_NETWORK, Artifact, student_artifact
from fewdistill_core.batches import to_images
from fewdistill_core.deploy.familiarity import FAMILIARITY, Familiarity
from fewdistill_core.deploy.predictor import Answer, Answered, OnUnreadable, Predictor, in_threads
from fewdistill_core.errors import require
from fewdistill_core.fitting.gate import Gate
from fewdistill_core.images.augment import centre_of
from fewdistill_core.images.reading import Source
from fewdistill_core.images.sizes import images_at_once
from fewdistill_core.networks import Outputs
from fewdistill_core.tasks import task_named
from fewdistill_core.tasks.task import calibrated

_HEAT_MAP_SIDE = 448

_DECODERS = 4


class Student(Predictor, nn.Module):
    """Maps (B, 3, height, width) RGB values from 0 to 1 to calibrated class probabilities."""

    def __init__(self, artifact: Artifact) -> None:
        nn.Module.__init__(self)
        Predictor.__init__(self, artifact.manifest)
        self.artifact, self.network = artifact, artifact.network()
        self.task = task_named(artifact.manifest["task"])
        self.temperature: float | list[float] = self.manifest["temperature"]
        has_it = FAMILIARITY in self.manifest["files"]
        self.familiarity = Familiarity(artifact.tensors(FAMILIARITY)) if has_it else None
        gate = artifact.manifest.get("gate")
        self.gate = Gate(gate["unsureness"], gate["says"]) if gate else None
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.judged(images)[self.decision.outputs[0]]

    def inputs(self, pixels: np.ndarray) -> Tensor:
        """What the network sees of (B, height, width, 3) bytes."""
        return centre_of(self.images(pixels), self.centre_crop)

    def images(self, pixels: np.ndarray) -> Tensor:
        return to_images(torch.from_numpy(pixels).to(self.network.mean.device))

    def decided(self, logits: Tensor) -> Tensor:
        return self.task.decide(calibrated(logits, self.manifest))

    def require_labels(self, what: str) -> None:
        require(self.task.has_classes or self.thresholds, f"{what} needs a student whose outputs are labels.")

    def judged(self, images: Tensor) -> dict[str, Tensor]:
        """Its decision's outputs by name, and then whether each image is familiar and was passed on."""
        outputs = self.judged_alone(centre_of(images, self.centre_crop))
        if self.gate:
            logits = outputs.pop("logits")
            for row in outputs["passed_on"].nonzero()[:, 0].tolist():
                (second,) = _session_of(
                    self.artifact.folder, self.manifest["files"][SECOND_NETWORK]["sha256"]
                ).run(None, {"images": images[row, None].numpy(force=True)})
                logits[row] = self.gate.joined(logits[row], logits.new_tensor(second[0]))
            outputs = {self.decision.outputs[0]: self.task.decide(logits)} | outputs
        return outputs

    def judged_alone(self, inputs: Tensor) -> dict[str, Tensor]:
        """With a second network, calibrated `logits` stand first, for that to change."""
        outputs = self.network(inputs) if self.familiarity else Outputs(self.network.classify(inputs), [])
        decided = [self.decided(outputs.logits), *self.task.further_outputs(outputs.logits)]
        familiar = {"familiar": self.familiarity(inputs, outputs.maps)} if self.familiarity else {}
        if not self.gate:
            return dict(zip(self.decision.outputs, decided, strict=True)) | familiar
        passed_on = self.task.unsureness(decided[0]) > self.gate.unsureness
        return {"logits": calibrated(outputs.logits, self.manifest), **familiar, "passed_on": passed_on}

    def answered(self, inputs: Iterator[Source], on_unreadable: OnUnreadable = None) -> Answered:
        decoded = in_threads(self.pixels, inputs, _DECODERS, on_unreadable)
        while batch := list(islice(decoded, images_at_once(self.image_size))):
            with torch.inference_mode():
                judged = self.judged(self.images(np.stack([pixels for _, pixels in batch])))
            outputs = {name: values.cpu().numpy() for name, values in judged.items()}
            yield from ((image, Answer.of(pixels, outputs, at)) for at, (image, pixels) in enumerate(batch))

    def _heat_map(self, image: Source, pixels: np.ndarray, answers: list[int]) -> Image.Image:
        """On the part of the picture that the student sees, in its own proportions."""
        from fewdistill_core.deploy.heat_maps import heat_maps, painted  # matplotlib is slow to import

        images = self.inputs(np.stack([pixels] * len(answers)))
        classes = torch.tensor(answers, device=images.device)
        heat = heat_maps(self.network, images, classes, self.task.has_classes).amax(0)
        picture = self.reader.rgb(self.reader.picture(image, max(_HEAT_MAP_SIDE, *pixels.shape)))
        if self.reader.framing != "whole":
            picture = Image.fromarray(self.reader.framed(picture, [2 * side for side in pixels.shape[:2]]))
        size = picture.size
        width, height = (max(1, round(side * max(_HEAT_MAP_SIDE, *pixels.shape) / max(size))) for side in size)
        return painted(ImageOps.fit(picture, (width, height), bleed=(1 - self.centre_crop) / 2), heat)


@lru_cache(2)
def _session_of(folder: Path, _checksum: str) -> Any:
    """Kept outside the student, which can then be copied and pickled."""
    from fewdistill_core.deploy.light import session_of

    return session_of(student_artifact(folder).content(SECOND_NETWORK))


def load_student(folder: str | os.PathLike[str]) -> Student:
    """Load from a run's folder, or from its `student` folder wherever that has been copied."""
    return Student(student_artifact(folder))
