"""Classic distillation (Hinton et al., 2015): the teachers' mean probabilities, softened by a temperature."""

from fewdistill.runs.baseline import LABELS_ALONE
from fewdistill.settings.overrides import Settings


def settings(shared: Settings) -> Settings:
    return {"meta_distiller": LABELS_ALONE | {"soft_labels": 1, "temperature": 4}}
