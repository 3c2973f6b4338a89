"""A second network as ONNX, and one file in which it runs only on the images that the student passes on."""

from typing import cast

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import ModelProto, TensorProto, compose, helper, numpy_helper
from torch import Tensor, nn

from fewdistill_core.fitting.gate import Gate
from fewdistill_core.fitting.probe import Probe
from fewdistill_core.images.sizes import Size, sides
from fewdistill_core.networks import Network

_PREFIX = "second/"
_DECIDED_BY = {"likeliest": "Softmax", "several": "Sigmoid"}


class Probed(nn.Module):
    """From the student's input to a probe's logits. It resizes by matrix products, which every runtime has."""

    def __init__(self, network: Network, probe: Probe, input_size: Size) -> None:
        super().__init__()
        self.network, (weight, bias) = network, probe.folded()
        self.probe_head = nn.Linear(*weight.shape)
        self.probe_head.load_state_dict({"weight": weight.T, "bias": bias})
        self.zooms = [
            F.interpolate(torch.eye(side)[None, None], (side, wanted), mode="bicubic", antialias=True)[0, 0]
            for side, wanted in zip(sides(input_size), sides(network.image_size), strict=True)
        ]

    def forward(self, images: Tensor) -> Tensor:
        for zoom in reversed(self.zooms):
            images = (images @ zoom).mT
        return self.probe_head(self.network(images).pooled()[:, -self.probe_head.in_features :])


def with_second(first: ModelProto, second: ModelProto, gate: Gate, decision: str) -> ModelProto:
    """`first` gives `logits` where `probabilities` belong, and `passed_on`.

    A loop takes those images one at a time, as int8's ranges would otherwise depend on the batch.
    """
    node, inner = helper.make_node, compose.add_prefix(second, _PREFIX).graph
    constants = {
        "first_say": np.float32(gate.says[0]),
        "second_say": np.float32(gate.says[1]),
        "axis": np.array([0]),
    }
    steps = [
        node("Gather", ["passed_rows", "turn"], ["row"], axis=1),
        node("Gather", ["images", "row"], [inner.input[0].name]),
        *inner.node,
        node("Gather", ["before", "row"], ["first_logits"]),
        node("Mul", ["first_logits", "first_say"], ["first_part"]),
        node("Mul", [inner.output[0].name, "second_say"], ["second_part"]),
        node("Add", ["first_part", "second_part"], ["joined"]),
        node("Unsqueeze", ["row", "axis"], ["place"]),
        node("ScatterND", ["before", "place", "joined"], ["after"]),
        node("Identity", ["goes_on"], ["still_goes_on"]),
    ]
    typed, answers = helper.make_tensor_value_info, first.graph.output[0]
    shape = ["batch", answers.type.tensor_type.shape.dim[1].dim_value]
    body = helper.make_graph(
        steps,
        "second",
        [
            typed("turn", TensorProto.INT64, []),
            typed("goes_on", TensorProto.BOOL, []),
            typed("before", TensorProto.FLOAT, shape),
        ],
        [typed("still_goes_on", TensorProto.BOOL, []), typed("after", TensorProto.FLOAT, shape)],
        [
            *inner.initializer,
            *(numpy_helper.from_array(cast(np.ndarray, v), name) for name, v in constants.items()),
        ],
    )
    first.graph.initializer.append(numpy_helper.from_array(np.array(True), "always"))
    first.graph.node.extend(
        [
            node("NonZero", ["passed_on"], ["passed_rows"]),
            node("Size", ["passed_rows"], ["turns"]),
            node("Loop", ["turns", "always", "logits"], ["final_logits"], body=body),
            node(_DECIDED_BY[decision], ["final_logits"], ["probabilities"]),
        ]
    )
    answers.name = "probabilities"
    onnx.checker.check_model(first)
    return first
