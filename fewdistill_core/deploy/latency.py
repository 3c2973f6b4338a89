"""What a network costs where it is deployed: one image, on one thread of onnxruntime."""

import time
from typing import NamedTuple

import numpy as np
import onnxruntime
from torch import Tensor, nn

from fewdistill_core.deploy.onnx_file import to_onnx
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


def measured_cost(network: Network) -> Cost:
    content = to_onnx(_Logits(network).eval(), network.image_size).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    image, times = np.zeros((1, 3, network.image_size, network.image_size), np.float32), list[float]()
    while len(times) < _LEAST_RUNS or sum(times) < _SECONDS:
        started = time.perf_counter()
        session.run(None, {"images": image})
        times.append(time.perf_counter() - started)
    # Other work on the machine only ever adds time.
    return Cost(1000 * float(np.quantile(times, 0.25)), len(content) / 1e6)
