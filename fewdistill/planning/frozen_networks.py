"""The default recipe's usual way: its teachers, and how long it tunes the student's last layers."""

from fewdistill.planning.draft import Draft
from fewdistill.planning.survey import Survey
from fewdistill.planning.whole_networks import between, learning_rate
from fewdistill.settings.overrides import Settings
from fewdistill.settings.resolve import without_teachers
from fewdistill_core.fitting.fit import is_worth_self_training
from fewdistill_core.images.sizes import Size

_BAGS = 20  # as in the paper
_ENOUGH_IMAGES = {"cpu": 1400, "cuda": 5000}  # with remixes
_PASSES = 5
# A remix costs a CPU a tenth of a second. Layers that trained so briefly do best halfway back to their start.
_BRIEF_PASSES, _BRIEF_KEPT = 3, 0.5
_STEPS = {"cpu": (100, 600), "cuda": (500, 3000)}


def teachers(draft: Draft) -> Settings:
    """A head on the external network, and one on the student's. They do as well as bags, and take no step."""
    if not draft.general.teachers:
        return without_teachers(draft.settings, {})
    student = draft.student
    sizes: dict[str, Size] = {student.backbone: draft.data.image_size}
    if student.external and student.external_pretrained and isinstance(student.external_size, int):
        sizes = {student.external: student.external_size, **sizes}
    heads: Settings = {"backbone": list(sizes), "frozen_at": list(sizes.values())}
    heads |= {} if draft.given("teacher", "lr", "optimizer", "weight_decay", "tasks") else {"steps": 0}
    if draft.given("teacher", "bag_size", "ensemble"):
        return {"teachers": _BAGS, "teacher": heads | {"first_takes_all": False}}
    return {"teachers": len(draft.teacher.frozen_at or sizes), "teacher": heads}


def remixes(surveyed: Survey, draft: Draft) -> Settings:
    """Remixes make up for missing images."""
    enough = _ENOUGH_IMAGES[draft.device]
    missing = max(enough - surveyed.labelled, enough / 2) - surveyed.unlabelled
    missing = min(missing, enough / 2) if _is_brief(surveyed, draft) else missing
    most = draft.data.batch_size * (draft.student.steps or enough) // 2
    return {"meta_distiller": {"remixes": between(0, missing, most)}}


def steps(surveyed: Survey, draft: Draft) -> Settings:
    (least, most), is_brief = _STEPS[draft.device], _is_brief(surveyed, draft)
    images = surveyed.labelled + surveyed.unlabelled + draft.student.remixes
    count = between(least, (_BRIEF_PASSES if is_brief else _PASSES) * images / draft.data.batch_size, most)
    rate = learning_rate(draft.student, draft.data.image_size)
    return {"meta_distiller": {"steps": count, "lr": rate} | ({"kept_share": _BRIEF_KEPT} if is_brief else {})}


def _is_brief(surveyed: Survey, draft: Draft) -> bool:
    """Where real images are few, longer training gains too little for a CPU's time."""
    has_pile = is_worth_self_training(surveyed.unlabelled, surveyed.labelled)
    return draft.device == "cpu" and surveyed.labelled < _ENOUGH_IMAGES["cpu"] and not has_pile
