import pytest
import torch

from fewdistill.methods.attention import attention_maps, direction_loss
from fewdistill.methods.jacobian import jacobian_loss


def test_attention_cares_where_a_map_is_active_and_not_how_strongly():
    left, right = torch.zeros(2, 1, 5, 4, 4)
    left[..., :2], right[..., 2:] = 1, 1
    coarse_left = -7 * left[:, :3, ::2, ::2]
    assert direction_loss(*attention_maps(left, coarse_left)).item() == pytest.approx(0, abs=1e-6)
    assert direction_loss(*attention_maps(right, coarse_left)).item() == pytest.approx(2)


def test_jacobians_of_linear_maps_are_their_rows_at_the_sources_peak():
    torch.manual_seed(0)
    images, ours, theirs = torch.randn(5, 6, requires_grad=True), torch.randn(3, 6), torch.randn(3, 6)
    peak = (images @ theirs.T).argmax(1)
    expected = (2 - 2 * torch.cosine_similarity(ours[peak], theirs[peak])).mean()
    torch.testing.assert_close(jacobian_loss(images @ ours.T, images @ theirs.T, images), expected)
