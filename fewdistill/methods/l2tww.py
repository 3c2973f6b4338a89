"""L2T-ww (Jang et al., 2019): meta-learned transfer from the external network alone."""

from fewdistill.methods import external_maps_only, external_of
from fewdistill.settings.overrides import Settings


def settings(shared: Settings) -> Settings:
    own = external_maps_only(shared) | {"eta": 1, "tc1": 2, "pair_activation": "relu6"}
    return {"meta_distiller": own, "external": external_of(shared)}
