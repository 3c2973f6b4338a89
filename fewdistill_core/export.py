"""A student as an ONNX file or a timm folder, each checked against PyTorch before it is written."""

import json
import logging
import tempfile
import warnings
from pathlib import Path

import onnx
import onnxruntime
import timm
import torch
from torch import Tensor

from fewdistill_core.artifacts import serialise
from fewdistill_core.augment import centre_of
from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.files import write_bytes
from fewdistill_core.networks import BUILT_IN, Architecture
from fewdistill_core.networks.small_resnet import SmallResNet
from fewdistill_core.student import Student

TOLERANCE = 1e-3  # in probability


def export_onnx(student: Student, path: Path) -> float:
    """Write one file that maps `images` to `probabilities`; return its largest difference from PyTorch."""
    require(not path.is_dir(), f"{path} is a folder; give the ONNX file's name.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                student,
                (_probe(student, 2),),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise FewdistillError(f"PyTorch cannot export this student to ONNX: {error}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    onnx.helper.set_model_props(
        model,
        {
            "classes": json.dumps(student.classes),
            "preprocessing": json.dumps(student.manifest["preprocessing"]),
        },
    )
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    difference = max(
        _checked_difference(student, images, torch.from_numpy(session.run(None, {"images": images.numpy()})[0]))
        for images in (_probe(student, 1), _probe(student, 5))
    )
    write_bytes(path, content)
    return difference


def export_timm(student: Student, folder: Path) -> float:
    """Write a folder for `timm.create_model("local-dir:FOLDER", pretrained=True)`; return as above."""
    require(not folder.is_file(), f"{folder} is a file; give a folder's name.")
    files = {
        "model.safetensors": serialise(student.network.body.state_dict()),
        "config.json": json.dumps(_timm_config(student), indent=1).encode(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
        model = timm.create_model(f"local-dir:{scratch}", pretrained=True).eval()
    images = _probe(student, 5)
    with torch.no_grad():
        logits = model((centre_of(images, student.centre_crop) - student.network.mean) / student.network.std)
    difference = _checked_difference(student, images, (logits / student.temperature).softmax(1))
    for name, content in files.items():
        write_bytes(folder / name, content)
    return difference


def _timm_config(student: Student) -> dict[str, object]:
    architecture = Architecture(**student.manifest["architecture"])
    if architecture.name == BUILT_IN:
        built_in = SmallResNet(**architecture.args)
        require(
            built_in.is_in_timm,
            "timm's ResNets have BatchNorm, residual connections and no sigmoid or tanh; export as onnx.",
        )
        name, args = "resnet18", built_in.timm_args()
    else:
        name, args = architecture.name.split(".")[0], architecture.timm_args()
    defaults = timm.models.get_pretrained_cfg(name)
    layer_names = {key: getattr(defaults, key) for key in ("first_conv", "classifier")} if defaults else {}
    return {
        "architecture": name,
        "num_classes": len(student.classes),
        "label_names": student.classes,
        "temperature": student.temperature,
        "model_args": args,
        "pretrained_cfg": {
            **layer_names,
            **student.network.normalisation,
            "input_size": [3, student.image_size, student.image_size],
            "interpolation": "bicubic",
            "crop_pct": student.centre_crop,
            "crop_mode": "center",
            "num_classes": len(student.classes),
        },
    }


def _probe(student: Student, images: int) -> Tensor:
    """Smooth random images: on white noise a network gives one saturated answer, which would hide errors."""
    coarse = torch.rand(images, 3, 4, 4, generator=torch.Generator().manual_seed(images))
    return torch.nn.functional.interpolate(coarse, student.image_size, mode="bilinear")


@torch.no_grad()
def _checked_difference(student: Student, images: Tensor, probabilities: Tensor) -> float:
    difference = (student(images) - probabilities).abs().max().item()
    require(
        difference <= TOLERANCE,
        f"The exported probabilities differ from PyTorch's by {difference:.2g}, so nothing was written.",
    )
    return difference
