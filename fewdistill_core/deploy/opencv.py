"""The same sums in other words, where OpenCV 4.10 would crash on PyTorch's or misread them."""

import copy
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fewdistill_core.networks.cpu_layers import WrittenOutHardsigmoid


class _Gelu(nn.Module):
    """In the one order that OpenCV recognises."""

    def forward(self, x: Tensor) -> Tensor:
        return x * ((x / 2**0.5).erf() + 1) * 0.5


def plainer(module: nn.Module) -> nn.Module:
    """A copy to export. Channels-last pooling and fused attention would become arithmetic on shapes."""
    copied: Any = copy.deepcopy(module).cpu().eval()
    for part in copied.modules():
        kind = type(part).__name__
        if hasattr(part, "fused_attn"):
            part.fused_attn = False
        elif hasattr(part, "set_attn_implementation"):  # Hugging Face's
            part.set_attn_implementation("eager")
        elif (
            kind in ("Hardsigmoid", "GELU", "GELUActivation") and getattr(part, "approximate", "none") == "none"
        ):
            part.__class__ = WrittenOutHardsigmoid if kind == "Hardsigmoid" else _Gelu
    return copied.to(memory_format=torch.contiguous_format)


def broadcast_tokens(graph: onnx.GraphProto) -> None:
    """A transformer repeats its class token for each image. OpenCV follows that only as a sum with zeros."""
    tokens = {part.name for part in graph.initializer if part.dims[:2] == [1, 1] and len(part.dims) == 3}
    joined = {name: node for node in graph.node if node.op_type == "Concat" for name in node.input[:-1]}
    for at, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Expand" and node.input[0] in tokens and (name := node.output[0]) in joined:
            constants = {f"{name}.axis": np.array([1]), f"{name}.zero": np.zeros(1, np.float32)}
            graph.initializer.extend(onnx.numpy_helper.from_array(part, key) for key, part in constants.items())
            steps = [
                onnx.helper.make_node("ReduceMean", [joined[name].input[-1], f"{name}.axis"], [f"{name}.mean"]),
                onnx.helper.make_node("Mul", [f"{name}.mean", f"{name}.zero"], [f"{name}.zeros"]),
                onnx.helper.make_node("Add", [f"{name}.zeros", node.input[0]], [name]),
            ]
            place = list(graph.node).index(joined[name])
            for step in reversed(steps):
                graph.node.insert(place, step)
            del graph.node[at]
