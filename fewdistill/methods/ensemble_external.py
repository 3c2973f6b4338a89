"""Ours, with an external network beside the teachers."""

from fewdistill.methods import external_of
from fewdistill.settings.overrides import Settings


def settings(shared: Settings) -> Settings:
    return {"teacher.ensemble": "bagging", "external": external_of(shared)}
