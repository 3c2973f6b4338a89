import pytest
import torch

from fewdistill_core.symmetry import asymmetry


def test_only_moves_that_a_class_shares_count():
    random = torch.Generator().manual_seed(0)
    plain, other = torch.randn(2, 60, 200, generator=random)
    labels = torch.arange(60) % 2
    opposite = (2 * labels[:, None] - 1) * torch.randn(200, generator=random)  # they cancel across classes
    assert asymmetry(plain, plain + opposite, labels) == pytest.approx(1, abs=1e-5)
    assert abs(asymmetry(plain, other, labels)) < 0.01
