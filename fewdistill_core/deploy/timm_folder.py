"""A student as a folder that timm loads."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from fewdistill_core.artifacts import serialise
from fewdistill_core.deploy.agreement import checked_agreement, framed
from fewdistill_core.deploy.student import Student
from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.files import read_json, write_bytes
from fewdistill_core.images.augment import centre_of
from fewdistill_core.images.reading import Source
from fewdistill_core.images.sizes import sides
from fewdistill_core.networks import BUILT_IN, NetworkSpec
from fewdistill_core.networks.from_timm import levels_of, timm_args
from fewdistill_core.networks.small_resnet import SmallResNet

_CONFIG, _WEIGHTS, _HEAD = "config.json", "model.safetensors", "head_on_depths.safetensors"


def export_timm(student: Student, folder: Path, samples: Sequence[Source], force: bool = False) -> str:
    """Write a folder for `timm.create_model("local-dir:FOLDER", pretrained=True)`, checked on `samples`."""
    require(
        not student.network.patch_head, "timm has no head on patches, which this student needs; export as onnx."
    )
    require(not folder.is_file(), f"{folder} is a file; give a folder's name.")
    require(
        force or _is_free_or_ours(folder),
        f"{folder} holds a model that fewdistill did not write. Choose another --out, or pass --force.",
    )
    weights, head = serialise(_timm_weights(student)), student.network.head
    config = _timm_config(student) | {"weights_sha256": hashlib.sha256(weights).hexdigest()}
    files = {_CONFIG: json.dumps(config, indent=1).encode(), _WEIGHTS: weights}
    if head:
        files[_HEAD] = serialise(head.folded() | {"levels": torch.tensor(_levels(student))})
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
        model = timm.create_model(f"local-dir:{scratch}", pretrained=True).eval()
    steps = student.manifest["preprocessing"]
    timms_own = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def prepared(image: Image.Image) -> Tensor:
        if suits_timms_transform(student):
            return timms_own(image)
        pixels = centre_of(to_tensor(framed(image, steps))[None], steps["centre_crop"])[0]
        return normalize(pixels, steps["mean"], steps["std"])

    def exported(images: list[Image.Image]) -> Tensor:
        batch = torch.stack([prepared(image) for image in images])
        return student.decided(_with_head(model, files[_HEAD], batch) if head else model(batch))

    agreement = checked_agreement(student, exported, samples)
    (folder / _HEAD).unlink(missing_ok=True)  # an earlier student's
    for name, content in files.items():
        write_bytes(folder / name, content)
    return agreement


def suits_timms_transform(student: Student) -> bool:
    """It resamples a central crop in its own way, which changes the answers."""
    return student.reader.framing == "whole" and student.centre_crop == 1


def _timm_weights(student: Student) -> dict[str, Tensor]:
    """timm's own classifier gets the likeness of a head on several depths that the last depth alone allows."""
    weights = {
        name: tensor
        for name, tensor in student.network.body.state_dict().items()
        if not name.startswith("depth_head.")
    }
    if head := student.network.head:
        classifier = getattr(student.network.body, "pretrained_cfg", {}).get("classifier", "fc")
        weights |= {f"{classifier}.{name}": tensor for name, tensor in head.plain.state_dict().items()}
    return weights


def _levels(student: Student) -> list[int]:
    require(
        hasattr(student.network.body, "forward_intermediates"),
        "timm gives no maps of this network, which the student's head reads; export as onnx.",
    )
    return levels_of(student.network)[:-1]


def _with_head(model: Any, saved: bytes, images: Tensor) -> Tensor:
    """The manual's steps."""
    head = safetensors.torch.load(saved)
    last, maps = model.forward_intermediates(images, head["levels"].tolist())
    features = torch.cat(
        [*(depth.mean((2, 3)) for depth in maps), model.forward_head(last, pre_logits=True)], 1
    )
    return features @ head["weight"].T + head["bias"]


def _is_free_or_ours(folder: Path) -> bool:
    config_file, weights = folder / _CONFIG, folder / _WEIGHTS
    if not config_file.exists():
        return not weights.exists()
    try:
        config = read_json(config_file)
    except FewdistillError:
        return False
    if not isinstance(config, dict) or not {"temperature", "label_names", "model_args"} <= config.keys():
        return False
    # Weights that were trained further are the user's. Format version 1 left no checksum to tell by.
    written = config.get("weights_sha256")
    return not (written and weights.exists()) or hashlib.sha256(weights.read_bytes()).hexdigest() == written


def _timm_config(student: Student) -> dict[str, object]:
    spec = NetworkSpec(**student.manifest["architecture"])
    require(
        spec.library != "transformers", f"{spec.name} is from transformers, and not in timm; export as onnx."
    )
    if spec.name == BUILT_IN:
        built_in = SmallResNet(**spec.args)
        require(
            built_in.is_in_timm,
            "timm's ResNets have BatchNorm, residual connections and no sigmoid or tanh; export as onnx.",
        )
        name, args = "resnet18", built_in.timm_args()
    else:
        name, args = spec.name.split(".")[0], timm_args(spec) | ({"depth": spec.blocks} if spec.blocks else {})
    defaults = timm.models.get_pretrained_cfg(name)
    layer_names = {key: getattr(defaults, key) for key in ("first_conv", "classifier")} if defaults else {}
    return {
        "architecture": name,
        "num_classes": len(student.classes),
        "label_names": student.classes,
        "temperature": student.temperature,
        **{key: value for key, value in student.manifest.items() if key in ("offsets", "thresholds")},
        "preprocessing": student.manifest["preprocessing"],
        "model_args": args,
        "pretrained_cfg": {
            **layer_names,
            **student.network.normalisation,
            "input_size": [3, *sides(student.image_size)],
            "interpolation": "bicubic",
            "crop_pct": student.centre_crop,
            "crop_mode": {"whole": "squash", "centre": "center", "padded": "border"}[student.reader.framing],
            "num_classes": len(student.classes),
        },
    }
