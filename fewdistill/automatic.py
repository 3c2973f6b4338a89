"""The default recipe's settings that follow the data and the student. Those that the user gives win."""

import timm

from fewdistill.hardware import uses_cuda
from fewdistill.overrides import Settings, merged
from fewdistill.schema import complete
from fewdistill.survey import Survey, survey
from fewdistill_core.networks import BUILT_IN

_SMALLEST_SIDE = 64  # pretrained networks shrink their input 32 times
_LARGEST_SIDE = {"cpu": 112, "cuda": 224}
_SIDE_STEP = 16  # most transformers' patch
_CENTRE_CROP = 0.875
_PIXELS_ON_CPU = 1200 * 32 * 64 * 64  # that the student is shown at most, to keep a run to minutes
_ENOUGH_IMAGES = 5000
_REMIXES_PER_STEP = 6  # so that the student meets each a few times
_LR = {"convolutional": 1.5e-3, "transformer": 2e-4, "random": 3e-3}


def with_automatic(recipe: Settings, chosen: Settings) -> Settings:
    """Each rule sees what the earlier ones and the user have set."""

    def current() -> Settings:
        return complete(merged(recipe, chosen))

    for rule in (student_settings, source_settings):
        recipe = merged(recipe, rule(current()))
    found = survey(current())
    for data_rule in (data_settings, lengths, remixes):
        recipe = merged(recipe, data_rule(found, current()))
    return current()


def student_settings(settings: Settings) -> Settings:
    """Teachers are built like the student, so that it can start from their mean."""
    student = settings["meta_distiller"]
    pretrained = student["pretrained"] and student["backbone"] != BUILT_IN
    network = {
        "backbone": student["backbone"],
        "backbone_args": student["backbone_args"],
        "pretrained": pretrained,
        "lr": _LR[_family(student["backbone"]) if pretrained else "random"],
    }
    return {"teacher": network, "meta_distiller": network}


def source_settings(settings: Settings) -> Settings:
    """Leave out what the teachers at hand cannot give."""
    student, teacher = settings["meta_distiller"], settings["teacher"]
    if not settings["teachers"]:
        labels_alone = {} if student["external"] else {"soft_labels": 0}
        return {"meta_distiller": {"beta": 0, "start_from_teachers": False, **labels_alone}}
    alike = all(teacher[key] == student[key] for key in ("backbone", "backbone_args", "pretrained"))
    return {"meta_distiller": {"start_from_teachers": alike and not teacher["tasks"]}}


def data_settings(found: Survey, settings: Settings) -> Settings:
    largest = _LARGEST_SIDE["cuda" if uses_cuda(settings["trainer"]) else "cpu"]
    side = min(max(found.side // _SIDE_STEP * _SIDE_STEP, _SMALLEST_SIDE), largest)
    orientation = {"flip": not found.has_sides, "rotate": not found.has_way_up}
    centre = max(_CENTRE_CROP, round(settings["data"]["min_crop"] ** 0.5, 3))  # never tighter than training's
    framing = {"image_size": side, "centre_crop": centre}
    return {"data": framing | ({} if found.has_sides is None else orientation)}


def lengths(found: Survey, settings: Settings) -> Settings:
    steps = _between(500, 40 * (found.labelled + found.unlabelled) ** 0.5, 4000)
    if not uses_cuda(settings["trainer"]):
        batch_pixels = settings["data"]["batch_size"] * settings["data"]["image_size"] ** 2
        steps = _between(300, _PIXELS_ON_CPU / batch_pixels, steps)
    return {
        "teacher": {"steps": _between(40, found.labelled / 8, steps // 6)},
        "meta_distiller": {"steps": steps},
    }


def remixes(found: Survey, settings: Settings) -> Settings:
    """Remixes make up for missing images."""
    missing, steps = _ENOUGH_IMAGES - found.labelled - found.unlabelled, settings["meta_distiller"]["steps"]
    return {"meta_distiller": {"remixes": _between(0, missing, _REMIXES_PER_STEP * (steps or _ENOUGH_IMAGES))}}


def in_brief(settings: Settings) -> str:
    data, student = settings["data"], settings["meta_distiller"]
    length = f"{student['epochs']} epochs" if student["epochs"] else f"{student['steps']} steps"
    return (
        f"The student trains for {length} at a learning rate of {student['lr']:g}, "
        f"with {student['remixes']} remixes; "
        f"data.flip is {str(data['flip']).lower()} and data.rotate is {str(data['rotate']).lower()}."
    )


def _between(least: int, wanted: float, most: int) -> int:
    return int(round(min(max(wanted, least), most), -1))


def _family(backbone: str) -> str:
    """timm's transformers are the networks whose input size is part of their architecture."""
    config = timm.models.get_pretrained_cfg(backbone)
    return "transformer" if config and config.fixed_input_size else "convolutional"
