"""Ours, with boosted teachers."""

from fewdistill.settings.overrides import Settings


def settings(shared: Settings) -> Settings:
    return {"teacher.ensemble": "boosting", "external": None}
