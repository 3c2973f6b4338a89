"""The student from random weights, on the labels alone."""

from fewdistill.runs.baseline import LABELS_ALONE
from fewdistill.settings.overrides import Settings


def settings(shared: Settings) -> Settings:
    return {"meta_distiller": LABELS_ALONE | {"pretrained": False, "lr_by_depth": None}}
