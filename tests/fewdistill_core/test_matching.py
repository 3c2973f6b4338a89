from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fewdistill_core.errors import FewdistillError
from fewdistill_core.meta.learner import build_learner
from fewdistill_core.meta.matching import Matching, candidate_pairs, transfer_loss
from fewdistill_core.meta.meta_networks import MetaNetworks
from fewdistill_core.networks import MapShape
from support.networks import Maps, tiny_network

SOURCE = [MapShape(5, 8, 8), MapShape(6, 3, 3)]
STUDENT = [MapShape(2, 16, 16), MapShape(3, 4, 4)]


def test_the_transfer_loss_follows_the_formula():
    torch.manual_seed(0)
    pairs = candidate_pairs("all", 2, 2)
    matching, meta = Matching(pairs, SOURCE, STUDENT), MetaNetworks(pairs, SOURCE, 2, "softmax", None)
    for parameter in meta.parameters():
        parameter.data.normal_()
    source, student = ([torch.randn(7, *shape) for shape in shapes] for shapes in (SOURCE, STUDENT))
    weights, expected = meta(source), 0
    for number, (m, n) in enumerate(pairs):
        size, r = min(SOURCE[m].height, STUDENT[n].height), matching.linear_maps[number]
        predicted = F.conv2d(student[n], r.weight[..., None, None], r.bias)
        error = (F.adaptive_avg_pool2d(predicted, size) - F.adaptive_avg_pool2d(source[m], size)).square()
        expected += (weights.pairs[:, number] * (weights.channels[number] * error.mean((2, 3))).sum(1)).mean()
        torch.testing.assert_close(weights.channels[number].sum(1), torch.ones(7))
    torch.testing.assert_close(weights.pairs.mean(1), torch.ones(7))
    torch.testing.assert_close(transfer_loss(matching(student, source), weights.combined()), expected)


@pytest.mark.parametrize("activation", ["softmax", "relu6"])
@pytest.mark.parametrize("layers", [1, 3])
def test_meta_networks_start_uniform(activation, layers):
    meta = MetaNetworks([(0, 0), (1, 1)], SOURCE, layers, activation, 10)
    weights = meta([torch.randn(4, *shape) for shape in SOURCE])
    torch.testing.assert_close(weights.pairs, torch.ones(4, 2))
    torch.testing.assert_close(weights.channels[0], torch.full((4, 5), 0.2))


def test_an_outlying_image_cannot_put_all_the_weight_on_one_channel():
    torch.manual_seed(0)
    meta = MetaNetworks([(0, 0)], SOURCE, 1, "softmax", 10)
    for parameter in meta.parameters():
        parameter.data.normal_()
    (weights,) = meta([1000 * torch.randn(4, *shape) for shape in SOURCE]).channels
    torch.testing.assert_close(weights.amax(1) / weights.amin(1), torch.full((4,), 10.0))


def test_candidate_pairs():
    assert [len(candidate_pairs(choice, 4, 4)) for choice in ("all", "near", "same")] == [16, 10, 4]
    assert candidate_pairs("same", 4, 2) == [(2, 0), (3, 1)]
    assert candidate_pairs([[4, 1]], 4, 4) == [(3, 0)]
    with pytest.raises(FewdistillError, match="from 1 to 4"):
        candidate_pairs([[0, 1]], 4, 4)


def test_the_external_map_is_trained_fixed_or_shared():
    student = tiny_network()

    def learner(shapes, choice):
        sources = [
            Maps(name, SimpleNamespace(shapes=own), choice if name == "external" else "own")
            for name, own in shapes.items()
        ]
        return build_learner(student, sources, "same")

    def trained(shapes, choice):
        return len(learner(shapes, choice).trainable())

    both, alone = {"merged": SOURCE, "external": SOURCE}, trained({"merged": SOURCE}, "own")
    assert trained(both, "own") == alone + 4
    assert trained(both, "fixed") == trained(both, "shared") == alone
    shared = learner(both, "shared").matchings
    assert shared["external"].linear_maps is shared["merged"].linear_maps
    with pytest.raises(FewdistillError, match="Use own or fixed"):
        trained({"merged": SOURCE, "external": STUDENT}, "shared")
