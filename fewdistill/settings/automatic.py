"""The default recipe's settings that follow the data and the student. Those that the user gives win."""

import timm
import torch

from datamodules import ImageDataModule
from fewdistill.settings.overrides import Settings, merged
from fewdistill.settings.survey import Orientation, Survey, listed_side, survey, surveyed_data
from fewdistill.settings.trainer import uses_cuda
from fewdistill_core.networks import BUILT_IN, NetworkSpec, build_network
from fewdistill_core.networks.layer_rates import parameters_by_depth
from fewdistill_core.networks.spec import library_of
from lightning_modules.teacher import backbone_names

_SMALLEST_SIDE = 64  # pretrained networks shrink their input 32 times
_LARGEST_SIDE = {"cpu": 112, "cuda": 224}
_SIDE_STEP = 16  # most transformers' patch
_CENTRE_CROP = 0.875
_PIXELS_ON_CPU = 1200 * 32 * 64 * 64  # that the student is shown, to keep a run to minutes
_PASSES_ON_CPU = 16  # over the real images, for which it may be shown up to twice as many
_ENOUGH_IMAGES = 5000
_REMIXES_PER_STEP = 6  # so that the student meets each a few times
_LR = {"transformer": 6e-4, "random": 3e-3}
# AdamW's steps ignore the weights' size, which differs tenfold between two published ResNet-18s.
_LR_PER_WEIGHT = 0.03
_BY_LAYER: Settings = {"lr_by_depth": [0, 0.2, 0.4, 1], "lr_for_norms": 6}
# The meta-networks then get a few dozen updates, too few to leave their start at the usual rate.
_RETIRING_TEACHERS: Settings = {"retire_teachers": True, "meta_lr": 3e-3}


def with_automatic(settings: Settings, chosen: Settings) -> tuple[Settings, ImageDataModule | None]:
    """Each rule sees what the earlier ones and the user have set. The data comes back too, if it was read."""

    def apply(found: Settings) -> None:
        nonlocal settings
        settings = merged(settings, _left_open(found, chosen))

    if settings["recipe"] != "default":
        data = surveyed_data(settings) if _judged(settings, chosen) else None
        apply(orientation(settings, chosen, data) if data else {})
        return settings, data
    for rule in (student_settings, source_settings):
        apply(rule(settings))
    # A guess from the files' headers, so that they are decoded at the right size at once.
    apply(data_settings(Survey(0, 0, listed_side(settings)), settings))
    data = surveyed_data(settings)
    apply(orientation(settings, chosen, data))
    found = survey(data)
    for data_rule in (data_settings, lengths, remixes):
        apply(data_rule(found, settings))
    apply(rates(settings))
    return settings, data


def _left_open(found: Settings, chosen: Settings) -> Settings:
    def is_open(key: str, given: Settings) -> bool:
        return key not in given and not (key == "steps" and given.get("epochs"))

    return {
        section: {key: value for key, value in own.items() if is_open(key, chosen.get(section) or {})}
        for section, own in found.items()
    }


def student_settings(settings: Settings) -> Settings:
    """Teachers are built like the student, so that maps of one depth are alike."""
    student = settings["meta_distiller"]
    pretrained = student["pretrained"] and student["backbone"] != BUILT_IN
    network = {
        "backbone": student["backbone"],
        "backbone_args": student["backbone_args"],
        "pretrained": pretrained,
    }
    # From random weights, a student needs the merged maps to the end.
    return {"teacher": network, "meta_distiller": network | (_RETIRING_TEACHERS if pretrained else {})}


def source_settings(settings: Settings) -> Settings:
    """Leave out what only teachers can give, if there are none."""
    if settings["teachers"]:
        return {}
    labels_alone = {} if settings["meta_distiller"]["external"] else {"soft_labels": 0}
    return {"meta_distiller": {"beta": 0, **labels_alone}}


def data_settings(found: Survey, settings: Settings) -> Settings:
    largest = _LARGEST_SIDE["cuda" if uses_cuda(settings["trainer"]) else "cpu"]
    side = min(max(found.side // _SIDE_STEP * _SIDE_STEP, _SMALLEST_SIDE), largest)
    centre = max(_CENTRE_CROP, round(settings["data"]["min_crop"] ** 0.5, 3))  # never tighter than training's
    return {
        "data": {"image_size": side, "centre_crop": centre if settings["data"]["framing"] == "centre" else 1.0}
    }


def orientation(settings: Settings, chosen: Settings, data: ImageDataModule) -> Settings:
    """Mirror, and in the default recipe turn, where a pretrained network finds that it changes no label."""
    judge = Orientation(data)
    rules = {"flip": judge.allows_mirroring, "rotate": judge.allows_turning}
    return {"data": {key: rules[key]() for key in _judged(settings, chosen)}}


def _judged(settings: Settings, chosen: Settings) -> list[str]:
    may_download = any(settings[section]["pretrained"] for section in ("teacher", "meta_distiller"))
    keys = ["flip", "rotate"] if settings["recipe"] == "default" else ["flip"]
    return [key for key in keys if may_download and key not in chosen["data"]]


def rates(settings: Settings) -> Settings:
    student, teacher, size = settings["meta_distiller"], settings["teacher"], settings["data"]["image_size"]
    own = _rates_of(student, size)
    alike = all(teacher[key] == student[key] for key in ("backbone", "backbone_args", "pretrained"))
    return {"meta_distiller": own, "teacher": own if alike else _rates_of(teacher, size)}


def lengths(found: Survey, settings: Settings) -> Settings:
    images, batch_size = found.labelled + found.unlabelled, settings["data"]["batch_size"]
    steps = _between(500, 40 * images**0.5, 4000)
    if not uses_cuda(settings["trainer"]):
        usual = _PIXELS_ON_CPU / (batch_size * settings["data"]["image_size"] ** 2)
        steps = _between(300, min(max(usual, _PASSES_ON_CPU * images / batch_size), 2 * usual), steps)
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


def _rates_of(section: Settings, size: int) -> Settings:
    """A mixed list of teachers gets the gentlest of their rates."""
    names = backbone_names(section["backbone"])
    if not section["pretrained"] or not names:
        return {"lr": _LR["random"]}
    if any(map(_is_transformer, names)):
        return {"lr": _LR["transformer"], **_BY_LAYER}
    sizes = [_weight_size(NetworkSpec(name, 2, size, section["backbone_args"] or {})) for name in names]
    return {"lr": float(f"{_LR_PER_WEIGHT * min(sizes):.1g}"), **_BY_LAYER}


def _weight_size(architecture: NetworkSpec) -> float:
    """The root mean square of the published weights that make the deepest map."""
    deepest = parameters_by_depth(build_network(architecture, pretrained=True))[-2]
    return torch.cat([p.detach().flatten() for p in deepest if p.ndim > 1]).square().mean().sqrt().item()


def _is_transformer(backbone: str) -> bool:
    """timm's transformers are the networks whose input size is part of their architecture."""
    if library_of(backbone) == "transformers":
        return True  # their gentle rate is the safer guess
    config = timm.models.get_pretrained_cfg(backbone.removeprefix("timm/"))
    return bool(config and config.fixed_input_size)
