"""A student as one ONNX file."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from PIL import Image
from torch import Tensor

from fewdistill_core.deploy.agreement import Agreement, checked_agreement, squared
from fewdistill_core.deploy.student import Student
from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.files import write_bytes
from fewdistill_core.images.reading import Source


def export_onnx(student: Student, path: Path, samples: Sequence[Source], force: bool = False) -> Agreement:
    """Write a file that maps `images` to `probabilities`, if it answers as the student does on `samples`."""
    require(not path.is_dir(), f"{path} is a folder; give the ONNX file's name.")
    require(
        force or not path.exists() or _is_ours(path),
        f"fewdistill did not write {path}. Choose another --out, or pass --force to replace it.",
    )
    content = _model_of(student).SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])

    def exported(images: list[Image.Image]) -> Tensor:
        pixels = np.stack([np.asarray(squared(image, steps), np.float32) for image in images])
        return torch.from_numpy(session.run(None, {"images": pixels.transpose(0, 3, 1, 2) / 255})[0])

    agreement = checked_agreement(student, exported, samples)
    write_bytes(path, content)
    return agreement


def _model_of(student: Student) -> onnx.ModelProto:
    model = to_onnx(student, student.image_size)
    described = {"classes": student.classes, "preprocessing": student.manifest["preprocessing"]}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in described.items()})
    return model


def to_onnx(module: torch.nn.Module, image_size: int) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                module,
                (torch.zeros(2, 3, image_size, image_size),),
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
    return model


def _is_ours(path: Path) -> bool:
    try:
        described = {each.key: each.value for each in onnx.load_from_string(path.read_bytes()).metadata_props}
    except DecodeError:
        return False
    return "classes" in described and '"centre_crop"' in described.get("preprocessing", "")
