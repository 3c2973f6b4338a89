"""Ours without meta-learning: every channel and pair weighs the same."""

from fewdistill.settings.overrides import Settings


def settings(shared: Settings) -> Settings:
    return {"teacher.ensemble": "bagging", "external": None, "meta_distiller.hypergradient": "off"}
