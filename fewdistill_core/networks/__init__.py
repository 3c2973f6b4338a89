"""Classifiers that also give their feature maps."""

from fewdistill_core.networks.build import BUILT_IN, Architecture, build_network, require_known
from fewdistill_core.networks.external import build_external, require_known_external
from fewdistill_core.networks.frozen import freeze
from fewdistill_core.networks.network import MapShape, Network, Outputs

__all__ = [
    "BUILT_IN",
    "Architecture",
    "MapShape",
    "Network",
    "Outputs",
    "build_external",
    "build_network",
    "freeze",
    "require_known",
    "require_known_external",
]
