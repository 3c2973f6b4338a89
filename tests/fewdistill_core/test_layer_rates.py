import pytest
import torch

from fewdistill_core.errors import FewdistillError
from fewdistill_core.networks import NetworkSpec, build_network
from fewdistill_core.networks.layer_rates import LayerRates, parameters_by_depth


def shares_by_name(by_depth, for_norms=1):
    network = build_network(NetworkSpec("resnet18", 3, 32))
    shares = LayerRates("teacher", by_depth, for_norms).apply(network)
    return {name: shares.get(p) if p.requires_grad else "frozen" for name, p in network.body.named_parameters()}


def test_each_layer_gets_the_share_of_the_map_that_it_leads_to():
    found = shares_by_name([0, 0.25, 0.5, 1], for_norms=6)
    expected = {
        "conv1.weight": "frozen",
        "layer1.1.bn2.bias": "frozen",
        "layer2.0.conv1.weight": 0.25,
        "layer3.0.downsample.0.weight": 0.5,
        "layer3.0.downsample.1.weight": 3,
        "layer4.1.conv2.weight": 1,
        "layer4.1.bn2.bias": 6,
        "fc.bias": None,
    }
    assert {name: found[name] for name in expected} == expected


def test_a_list_of_another_length_ends_at_the_deepest_map():
    assert shares_by_name([0, 1]) == shares_by_name([0, 0, 0, 1]) == shares_by_name([1, 0, 0, 0, 1])


@pytest.mark.parametrize(
    "name", ["small_resnet", "mobilenetv3_small_050", "convnext_atto", "vit_tiny_patch16_224"]
)
def test_a_map_depends_on_its_own_depth_and_on_no_later_one(name):
    network = build_network(NetworkSpec(name, 3, 32))
    depths = parameters_by_depth(network)
    assert sum(map(len, depths)) == len(list(network.parameters()))
    for depth, feature_map in enumerate(network(torch.rand(2, 3, 32, 32)).maps):
        own, later = depths[depth], [p for deeper in depths[depth + 1 :] for p in deeper]
        found = torch.autograd.grad(feature_map.sum(), own + later, retain_graph=True, allow_unused=True)
        assert [gradient is not None for gradient in found] == [True] * len(own) + [False] * len(later)


@pytest.mark.parametrize("by_depth", [[], [1, 0], [-1, 1], [2, 1], [float("nan"), 1]])
def test_shares_that_cannot_train_are_refused(by_depth):
    with pytest.raises(FewdistillError, match=r"teacher\.lr_by_depth"):
        LayerRates("teacher", by_depth, 1)
