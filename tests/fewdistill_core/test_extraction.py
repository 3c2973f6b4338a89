"""DINOv2's vectors in each precision, against float32's."""

import numpy as np
import pytest
import torch

from fewdistill_core.batches import to_images
from fewdistill_core.features.extraction import Embedder
from fewdistill_core.networks import NetworkSpec, build_network, freeze
from support.pictures import marked

pytestmark = pytest.mark.slow


def test_shorter_types_stay_close_whatever_the_batch():
    network, cpu = build_network(NetworkSpec("facebook/dinov2-small", 0, 42), True), torch.device("cpu")
    images = to_images(torch.tensor(np.stack([marked(number) for number in range(8)])))
    exact = Embedder(freeze(network), cpu, torch.float32).vectors(images)
    mixed, small = (
        Embedder(freeze(network), cpu, torch.bfloat16),
        Embedder(freeze(network), cpu, torch.float32, True),
    )
    errors = [(each.vectors(images) - exact).norm() / (exact - exact.mean(0)).norm() for each in (mixed, small)]
    assert 0 < errors[0] < 0.05 and errors[1] < 0.3 and bool(errors[1]) == small.is_int8
    torch.testing.assert_close(small.vectors(images[:2]), small.vectors(images)[:2], atol=1e-3, rtol=0)
