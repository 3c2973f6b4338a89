"""What a network costs where it is deployed: one image, on one thread of onnxruntime."""

import time
from typing import NamedTuple

import numpy as np
from onnx import ModelProto
from torch import Tensor, nn

from fewdistill_core.deploy.light import session_of
from fewdistill_core.deploy.onnx_file import to_onnx
from fewdistill_core.deploy.quantising import with_activations
from fewdistill_core.networks import Network

_LEAST_RUNS, _SECONDS = 5, 0.5


class Cost(NamedTuple):
    ms: float
    mb: float


class _Logits(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network.classify(images)


def measured_cost(network: Network, int8: bool = False) -> Cost:
    """`int8` is for a transformer, which needs no images for it."""
    model = to_onnx(_Logits(network), network.image_size)
    return cost_of(with_activations(model, np.empty(0)) if int8 else model, network.image_size)


def cost_of(model: ModelProto, image_size: int) -> Cost:
    session = session_of(content := model.SerializeToString(), threads=1)
    image, times = np.zeros((1, 3, image_size, image_size), np.float32), list[float]()
    while len(times) < _LEAST_RUNS or sum(times) < _SECONDS:
        started = time.perf_counter()
        session.run(None, {"images": image})
        times.append(time.perf_counter() - started)
    # Other work on the machine only ever adds time.
    return Cost(1000 * float(np.quantile(times, 0.25)), len(content) / 1e6)
