import pytest
import torch

from fewdistill_core.meta.learner import build_learner
from fewdistill_core.meta.saliency import effective_pixel_ratio, saliency
from support.networks import Maps, images_and_labels, tiny_network


def test_saliency_matches_finite_differences_at_a_pixel():
    source, images = tiny_network(1).double().eval(), images_and_labels(2)[0].double()
    learner = build_learner(tiny_network(), [Maps("merged", source)], "all").double().eval()
    maps, weights = [m.detach() for m in source(images).maps], torch.rand(2, 32, dtype=torch.float64)

    def loss(colour, step):
        moved = images.clone()
        moved[1, colour, 5, 9] += step
        return (weights * learner(moved, {"merged": maps})[1]["merged"][-1]).sum().item()

    expected = max(abs(loss(colour, 1e-6) - loss(colour, -1e-6)) / 2e-6 for colour in range(3))
    assert saliency(learner, images, "merged", maps, [weights])[0][1, 5, 9].item() == pytest.approx(
        expected, 1e-4
    )


def test_effective_pixels_are_those_above_their_own_maps_mean():
    maps = torch.tensor([[[0.0, 0], [0, 8]], [[100.0, 101], [101, 101]]])
    assert effective_pixel_ratio(maps).tolist() == [0.25, 0.75]
