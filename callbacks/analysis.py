"""What the report cannot get from the artifacts: pictures, maps and saliency."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from datamodules import ImageDataModule
from fewdistill_core.batches import to_images
from fewdistill_core.files import write_bytes
from fewdistill_core.meta.saliency import effective_pixel_ratio, saliency
from fewdistill_core.seeding import generator
from fewdistill_core.sources import MergedTeachers
from lightning_modules import MetaDistiller

ANALYSIS = "analysis.safetensors"
_MISTAKES = 24
_MEASURED = 64  # images with an effective-pixel ratio
_SHOWN = 6
_BATCH = 8


@torch.no_grad()
def record_analysis(
    path: Path, distiller: MetaDistiller, data: ImageDataModule, predictions: dict[str, Tensor]
) -> None:
    name = next(name for name in ("test", "val", "train") if len(data.splits[name]))
    split, mistaken = data.splits[name], []
    tensors: dict[str, Tensor] = {}
    if name != "train":
        worst = _worst_mistakes(predictions[f"{name}_logits"], predictions[f"{name}_labels"])
        mistaken = [split.images[index].entry.name for index in worst.tolist()]
        tensors |= {
            "mistakes": worst,
            "mistake_pixels": torch.tensor(data.store.pixels[split.rows[worst.numpy()]]),
        }
    if any(distiller.sources[phase.source].is_live for phase in distiller.guidance.matched):
        rows = generator(data.seed, "analysis").permutation(split.rows)[:_MEASURED]
        tensors |= _transfer(distiller, data.store.pixels[rows])
    tensors = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(tensors, {"mistaken": json.dumps(mistaken)}))


def _worst_mistakes(logits: Tensor, labels: Tensor) -> Tensor:
    confidence, predicted = logits.softmax(1).max(1)
    order = confidence.argsort(descending=True, stable=True)
    return order[(predicted != labels)[order]][:_MISTAKES]


def _transfer(distiller: MetaDistiller, pixels: np.ndarray) -> dict[str, Tensor]:
    name = next(own.source for own in distiller.guidance.matched if distiller.sources[own.source].is_live)
    source, found = distiller.sources[name], defaultdict(list)
    for part in torch.tensor(pixels).split(_BATCH):
        images = to_images(part).to(distiller.network.mean)
        maps = source(images).maps
        learned = distiller.transfer_weights(name, maps).channels[-1]
        weightings = {"uniform": torch.full_like(learned, 1 / learned.shape[1])}
        if name in distiller.meta_networks:
            weightings["learned"] = learned
        results = saliency(distiller.learner, images, name, maps, list(weightings.values()))
        for weighting, result in zip(weightings, results, strict=True):
            found[f"saliency_{weighting}"].append(result)
            found[f"ratio_{weighting}"].append(effective_pixel_ratio(result))
        for depth, decoder in enumerate(source.merge.decoders if isinstance(source, MergedTeachers) else ()):
            found[f"merged_{depth + 1}"].append(decoder(maps[depth]) / 4 + 0.5)  # undoes the scaling of e_k
    tensors = {
        key: torch.cat(parts)[: None if key.startswith("ratio") else _SHOWN] for key, parts in found.items()
    }
    return tensors | {"pixels": torch.tensor(pixels[:_SHOWN])}
