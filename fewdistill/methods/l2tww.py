"""L2T-ww (Jang et al., 2019): meta-learned transfer from the external network alone."""

from fewdistill.baseline import MAPS_ONLY
from fewdistill.methods import external_of
from fewdistill.overrides import Settings


def settings(shared: Settings) -> Settings:
    own = MAPS_ONLY | {"beta": 0, "eta": 1, "tc1": 2, "pair_activation": "relu6"}
    return {"meta_distiller": own, "external": external_of(shared)}
