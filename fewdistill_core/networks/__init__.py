"""Classifiers that also give their feature maps."""

from fewdistill_core.networks.build import build_network, require_known
from fewdistill_core.networks.frozen import freeze
from fewdistill_core.networks.network import MapShape, Network, Outputs
from fewdistill_core.networks.spec import BUILT_IN, NetworkSpec

__all__ = [
    "BUILT_IN",
    "MapShape",
    "Network",
    "NetworkSpec",
    "Outputs",
    "build_network",
    "freeze",
    "require_known",
]
