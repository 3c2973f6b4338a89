"""The student from random weights, on the labels alone."""

from fewdistill.overrides import Settings


def settings(shared: Settings) -> Settings:
    return {"meta_distiller": {"pretrained": False, "beta": 0, "external": None}}
