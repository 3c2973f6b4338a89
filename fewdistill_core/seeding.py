"""Randomness as a function of names and counters, so that nothing depends on what ran before."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fewdistill_core.files import digest_of


def derive_seed(*keys: int | str) -> int:
    return int(digest_of(*keys)[:15], 16)


def generator(*keys: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*keys))


@contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Fix PyTorch's CPU generator inside the block, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*keys))
        yield
