"""Ours: bagged teachers, merged maps and meta-learning."""

from fewdistill.settings.overrides import Settings


def settings(shared: Settings) -> Settings:
    return {"teacher.ensemble": "bagging", "external": None}
