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

from fewdistill_core.artifacts import Artifact
from fewdistill_core.deploy.agreement import checked_agreement, framed, made_up_pictures
from fewdistill_core.deploy.conversions import kept_conversion
from fewdistill_core.deploy.light import as_inputs, session_of, store_onnx, stored_onnx
from fewdistill_core.deploy.onnx_cascade import with_stages
from fewdistill_core.deploy.opencv import broadcast_tokens, plainer
from fewdistill_core.deploy.student import Student
from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.images.reading import Source
from fewdistill_core.images.sizes import Size, sides
from fewdistill_core.networks import Network
from fewdistill_core.progress import quiet_loggers
from fewdistill_core.tasks import Task
from fewdistill_core.verdict import Verdict

_OPSET, _IR_VERSION = 18, 8  # the oldest that PyTorch's exporter writes
_MAP = "anomaly_map"
_QUICKLY_CHECKED = 3  # pictures: one alone, and a batch


class _RowZoom(nn.Module):
    """Enlarges the rows within a margin to the whole height, as bilinear resizing does."""

    def __init__(self, side: int, margin: int) -> None:
        super().__init__()
        kept = torch.arange(margin, side - margin, dtype=torch.float64)
        places = F.interpolate(kept[None, None], side, mode="linear")[0, 0].clamp(kept[0], kept[-1])
        self.above, self.below = places.floor().long(), places.ceil().long()
        self.shares = places.frac().float()[:, None]

    def forward(self, images: Tensor) -> Tensor:
        above, below = (images.index_select(2, rows) for rows in (self.above, self.below))
        return above + self.shares * (below - above)


class _Deployed(nn.Module):
    """Its centre crop picks rows and columns, since OpenCV misreads the `Resize` that PyTorch writes."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student, size = student, sides(student.image_size)
        margins = [round(side * (1 - student.centre_crop) / 2) for side in size]
        self.zooms = nn.ModuleList(map(_RowZoom, size, margins) if all(margins) else ())

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        for zoom in self.zooms:
            images = zoom(images).mT
        return tuple(self.student.judged_alone(images).values())


class _Tail(nn.Module):
    """All that follows a student's frozen layers."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student = student

    def forward(self, images: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.student.judged_by_vectors(vectors, images).values())


class _Stage(nn.Module):
    """A network's pooled vectors or its logits. It resizes by matrix products, which every runtime has."""

    def __init__(self, network: Network, input_size: Size, decide: nn.Module | None) -> None:
        super().__init__()
        self.network, self.decide = network, decide
        self.zooms = [
            F.interpolate(torch.eye(side)[None, None], (side, wanted), mode="bicubic", antialias=True)[0, 0]
            for side, wanted in zip(sides(input_size), sides(network.image_size), strict=True)
            if sides(input_size) != sides(network.image_size)
        ]

    def forward(self, images: Tensor) -> Tensor:
        for zoom in reversed(self.zooms):
            images = (images @ zoom).mT
        return self.decide(self.network.classify(images)) if self.decide else self.network(images).pooled()


class _Decision(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return (outputs := self.task.decide(logits)), self.task.uncertainty(outputs)


def stage_to_onnx(network: Network, input_size: Size, decide: nn.Module | None = None) -> onnx.ModelProto:
    """A network for images of that size, as a cascade runs it. It gives vectors, or `decide` of its logits."""
    return to_onnx(_Stage(network, input_size, decide), input_size, ["logits" if decide else "vectors"])


def full_model(student: Student) -> onnx.ModelProto:
    """With every output that the student has."""
    if student.manifest == student.artifact.manifest and (content := stored_onnx(student.artifact)):
        model = onnx.load_from_string(content)
        if student.has_anomaly_map == any(output.name == _MAP for output in model.graph.output):
            return model
    model = _first_stage(student)
    if student.stages:
        later = [onnx.load_from_string(student.stage_file(number)) for number in range(len(student.stages))]
        decision = exported(
            _Decision(student.task), {"logits": torch.rand(2, len(student.classes))}, ["decided", "uncertainty"]
        )
        model = with_stages(model, later, student.stages, decision)
    return _described(model, student)


def _first_stage(student: Student) -> onnx.ModelProto:
    """Tracing the network takes most of an export's time, so it uses any conversion that is kept."""
    outputs = [*student.judged_alone(student.network.made_up_image())]
    if not (conversion := kept_conversion(student.manifest.get("conversion"))):
        return to_onnx(_Deployed(student), student.image_size, outputs)
    examples = {
        "images": torch.zeros(2, 3, *sides(student.image_size)),
        "vectors": torch.zeros(2, sum(conversion.widths)),
    }
    model = exported(_Tail(student), examples, outputs)
    layers = onnx.compose.add_prefix(
        onnx.load_from_string(conversion.content), "frozen/", rename_inputs=False, rename_outputs=False
    ).graph
    nodes = [*layers.node, *model.graph.node]
    del model.graph.node[:], model.graph.input[1]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(layers.initializer)
    model.graph.value_info.extend([*layers.value_info, *layers.output])
    return model


def model_of(student: Student, familiar: bool = False, anomaly_map: bool = False) -> onnx.ModelProto:
    """With its decision's outputs, and those that are asked for."""
    require(student.has_anomaly_map or not anomaly_map, "--anomaly_map needs an inspector.")
    require(
        student.familiarity or not familiar,
        "A student of format version 1 cannot tell unfamiliar images. Leave out --familiar.",
    )
    model = full_model(student)
    if familiar and not student.has_anomaly_map:
        return model
    if student.stages:  # the extractor would not follow its loops
        del model.graph.output[1:]
        remove_unused_nodes(model)
        return model
    asked = [name for name, is_asked in {"familiar": familiar, _MAP: anomaly_map}.items() if is_asked]
    return _described(Extractor(model).extract_model(["images"], [*student.decision.outputs, *asked]), student)


def keep_onnx(artifact: Artifact) -> None:
    """Store the whole student as ONNX in its folder, with which `predict` starts at once."""
    if stored_onnx(artifact):
        return
    student = Student(artifact)
    try:
        check_onnx(student, model := full_model(student), made_up_pictures()[:_QUICKLY_CHECKED])
    except FewdistillError:
        logging.getLogger("fewdistill").info(
            "This student does not export to ONNX, so `predict` will run it in PyTorch."
        )
        return
    store_onnx(artifact, model.SerializeToString())


def check_onnx(student: Student, model: onnx.ModelProto, samples: Sequence[Source]) -> str:
    """Refuse a model that does not answer as the student does on `samples`."""
    session = session_of(model.SerializeToString())
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])

    def answered(images: list[Image.Image]) -> Tensor:
        pixels = np.stack([np.asarray(framed(image, steps)) for image in images])
        return torch.from_numpy(session.run(None, as_inputs(pixels))[0])

    return checked_agreement(student, answered, samples)


def refuse_foreign(path: Path, force: bool) -> None:
    require(not path.is_dir(), f"{path} is a folder; give the ONNX file's name.")
    require(
        force or not path.exists() or _is_ours(path),
        f"fewdistill did not write {path}. Choose another --out, or pass --force to replace it.",
    )


def to_onnx(module: nn.Module, image_size: Size, outputs: Sequence[str] = ("logits",)) -> onnx.ModelProto:
    return exported(module, {"images": torch.zeros(2, 3, *sides(image_size))}, outputs)


def exported(
    module: nn.Module,
    examples: dict[str, Tensor],
    outputs: Sequence[str],
    free_axes: dict[int, str] | None = None,
) -> onnx.ModelProto:
    """Trace it on those inputs. Only the batch's size may vary, unless `free_axes` names others."""
    with warnings.catch_warnings(action="ignore"), quiet_loggers(logging.ERROR, "torch.onnx"):
        try:
            program = torch.onnx.export(
                plainer(module),
                tuple(examples.values()),
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=(free_axes or {0: "batch"},) * len(examples),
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
