"""FitNet's hint (Romero et al., 2015): one middle map of the external network, learnt beside the labels."""

from fewdistill.methods import external_maps_only, external_of
from fewdistill.settings.overrides import Settings


def settings(shared: Settings) -> Settings:
    own = external_maps_only(shared) | {"pairs": [[3, 3]], "hypergradient": "off"}
    return {"meta_distiller": own, "external": external_of(shared)}
