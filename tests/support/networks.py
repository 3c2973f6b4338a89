"""Tiny networks and look-aheads for testing the maths."""

import torch

from fewdistill_core.networks import Architecture, build_network
from fewdistill_core.seeding import seeded


def tiny_network(seed=0, size=32, classes=3, **args):
    with seeded(seed):
        return build_network(Architecture("small_resnet", classes, size, {"width": 4, **args}))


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
