"""Tiny networks and look-aheads for testing the maths."""

import torch

from fewdistill_core.networks import NetworkSpec, build_network
from fewdistill_core.networks.cpu_layers import adapt_layers
from fewdistill_core.seeding import seeded
from fewdistill_core.sources import MapUse, Source


def tiny_network(seed=0, size=32, classes=3, **args):
    with seeded(seed):
        # As in training: without it, oneDNN's backward pass corrupts the heap at this width.
        return adapt_layers(build_network(NetworkSpec("small_resnet", classes, size, {"width": 4, **args})))


class Maps(Source):
    """A source that only declares a network's maps."""

    def __init__(self, name, network, linear_map="own"):
        super().__init__()
        self.name, self.shapes, self.map_use = name, network.shapes, MapUse(1, linear_map=linear_map)


def images_and_labels(count=8, size=32, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.rand(count, 3, size, size, generator=random), torch.arange(count) % 3


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def cosine(first, second):
    return torch.cosine_similarity(first.double(), second.double(), 0, eps=1e-30).item()


def copy_of_state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
