"""Which images a student was trained and judged on, by the hashes of their content."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fewdistill_core.artifacts import Artifact

SEEN_IMAGES = "images.safetensors"


def as_tensors(digests: Mapping[str, Sequence[str]]) -> dict[str, Tensor]:
    return {
        split: torch.tensor([list(bytes.fromhex(digest)) for digest in own], dtype=torch.uint8)
        for split, own in digests.items()
    }


def seen_images(student: Artifact) -> dict[str, list[str]] | None:
    """In each split's order, and `unlabelled`. None for a run of format version 1, which kept no list."""
    if SEEN_IMAGES not in student.manifest["files"]:
        return None
    return {
        split: [row.tobytes().hex() for row in own.numpy()]
        for split, own in student.tensors(SEEN_IMAGES).items()
    }
