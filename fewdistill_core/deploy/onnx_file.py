"""A student as one ONNX file, in a form that old runtimes load."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from google.protobuf.message import DecodeError
from onnx.utils import Extractor
from onnxscript.optimizer import remove_unused_nodes
from PIL import Image
from torch import Tensor, nn

from fewdistill_core.artifacts import SECOND_NETWORK
from fewdistill_core.deploy.agreement import checked_agreement, framed
from fewdistill_core.deploy.light import as_inputs, session_of, stored_onnx
from fewdistill_core.deploy.opencv import broadcast_tokens, plainer
from fewdistill_core.deploy.second_network import with_second
from fewdistill_core.deploy.student import Student
from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.images.reading import Source
from fewdistill_core.images.sizes import Size, sides
from fewdistill_core.verdict import Verdict

_OPSET, _IR_VERSION = 18, 8  # the oldest that PyTorch's exporter writes


class _Deployed(nn.Module):
    """Its centre crop is two matrix products, since OpenCV misreads the `Resize` that PyTorch writes."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student, size = student, sides(student.image_size)
        margins = [round(side * (1 - student.centre_crop) / 2) for side in size]
        self.zooms = [
            F.interpolate(torch.eye(side)[None, :, margin:-margin], side, mode="linear")[0]
            for side, margin in zip(size, margins, strict=True)
            if all(margins)
        ]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        for zoom in reversed(self.zooms):
            images = (images @ zoom).mT
        return tuple(self.student.judged_alone(images).values())


def full_model(student: Student) -> onnx.ModelProto:
    """With every output that the student has."""
    if content := stored_onnx(student.artifact):
        return onnx.load_from_string(content)
    outputs = [*student.judged_alone(student.network.made_up_image())]
    model = to_onnx(_Deployed(student), student.image_size, outputs)
    if student.gate:
        second = onnx.load_from_string(student.artifact.content(SECOND_NETWORK))
        model = with_second(model, second, student.gate, student.manifest["decision"])
    return _described(model, student)


def model_of(student: Student, familiar: bool = False) -> onnx.ModelProto:
    require(
        student.familiarity or not familiar,
        "A student of format version 1 cannot tell unfamiliar images. Leave out --familiar.",
    )
    model = full_model(student)
    if familiar:
        return model
    if student.gate:  # the extractor would not follow its loop
        del model.graph.output[1:]
        remove_unused_nodes(model)
        return model
    return _described(Extractor(model).extract_model(["images"], [*student.decision.outputs]), student)


def check_onnx(student: Student, model: onnx.ModelProto, samples: Sequence[Source]) -> str:
    """Refuse a model that does not answer as the student does on `samples`."""
    session = session_of(model.SerializeToString())
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])

    def exported(images: list[Image.Image]) -> Tensor:
        pixels = np.stack([np.asarray(framed(image, steps)) for image in images])
        return torch.from_numpy(session.run(None, as_inputs(pixels))[0])

    return checked_agreement(student, exported, samples)


def refuse_foreign(path: Path, force: bool) -> None:
    require(not path.is_dir(), f"{path} is a folder; give the ONNX file's name.")
    require(
        force or not path.exists() or _is_ours(path),
        f"fewdistill did not write {path}. Choose another --out, or pass --force to replace it.",
    )


def to_onnx(module: nn.Module, image_size: Size, outputs: Sequence[str] = ("logits",)) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                plainer(module),
                (torch.zeros(2, 3, *sides(image_size)),),
                input_names=["images"],
                output_names=list(outputs),
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise FewdistillError(f"PyTorch cannot export this student to ONNX: {error}") from error
    assert program is not None
    model, model.ir_version = program.model_proto, _IR_VERSION
    broadcast_tokens(graph := model.graph)
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # newer than that version, and with this machine's paths in stack traces
    return model


def _described(model: onnx.ModelProto, student: Student) -> onnx.ModelProto:
    described = {"classes": student.classes, "preprocessing": student.manifest["preprocessing"]}
    described |= {key: value for key, value in student.manifest.items() if key in ("threshold", "thresholds")}
    described |= verdict.entries() if (verdict := Verdict.stored(student.manifest)) else {}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in described.items()})
    return model


def _is_ours(path: Path) -> bool:
    try:
        described = {each.key: each.value for each in onnx.load_from_string(path.read_bytes()).metadata_props}
    except DecodeError:
        return False
    return "classes" in described and '"centre_crop"' in described.get("preprocessing", "")
