"""The settings that follow the data, the budget and the student. Those that the user gives win."""

import logging
from statistics import mean

import numpy as np

from datamodules import ImageDataModule
from fewdistill.settings import students, whole_networks
from fewdistill.settings.devices import uses_cuda
from fewdistill.settings.inheritance import flat
from fewdistill.settings.overrides import Settings, merged
from fewdistill.settings.survey import Orientation, Survey, listed_side, survey, surveyed_data
from fewdistill.settings.whole_networks import between, learning_rate
from fewdistill_core.images.symmetry import LEAST_PER_CLASS
from fewdistill_core.losses.probe_start import share_of_training
from fewdistill_core.networks import BUILT_IN

log = logging.getLogger("fewdistill")
_UNLISTED_SIZE = 160  # for a student that the table lacks
_ENOUGH_IMAGES = {"cpu": 1400, "cuda": 5000}  # with remixes
_PASSES = 5  # over all images
_STEPS = {"cpu": (100, 600), "cuda": (500, 3000)}
_BAGS = 20  # as in the paper
_CONVINCING = 50  # images that a probe must get all right, to leave nothing to gain
_BLIND = 0.3  # the share of the way from chance to all right, below which frozen networks miss what matters
# Lightning needs one step to call the hooks that fit and save the head.
_HEAD_ALONE: Settings = {"baseline": False, "meta_distiller": {"steps": 1, "lr": 1e-6, "lr_by_depth": [0]}}
_NO_SOURCES: Settings = {
    "teachers": 0,
    "meta_distiller": {
        "external": None,
        "soft_labels": 0.0,
        "embedding": 0.0,
        "beta": 0.0,
        "views": 0,
        "remixes": 0,
    },
}


class Choices:
    """Each rule sees what the earlier ones and the user have set."""

    def __init__(self, settings: Settings, chosen: Settings) -> None:
        self.settings, self.chosen = settings, chosen

    def apply(self, found: Settings) -> None:
        found = _left_open(found, self.chosen)
        automatic = sorted({*(self.settings["automatic"] or ()), *flat(found)})
        self.settings = merged(self.settings, found, {"automatic": automatic})

    def given(self, section: str, *keys: str) -> bool:
        return any(key in (self.chosen.get(section) or {}) for key in keys)


def with_automatic(settings: Settings, chosen: Settings) -> tuple[Settings, ImageDataModule | None]:
    """The data comes back too, if it was read."""
    choices = Choices(settings, chosen)
    if settings["recipe"] != "default":
        data = surveyed_data(settings) if _judged(choices) else None
        choices.apply(_orientation(choices, Orientation(data)) if data else {})
        return choices.settings, data
    if _asks_for_whole_networks(choices):
        return _with_whole_networks(choices, None)
    shortlist = students.shortlist(settings, chosen)
    choices.apply({"data": {"image_size": shortlist[0].size if shortlist else _UNLISTED_SIZE}})
    data = surveyed_data(choices.settings, [own.size for own in shortlist])
    tried = students.choose(shortlist, data, settings["trainer"]) if shortlist else []
    choices.settings["choice"] = students.as_settings(tried)
    choices.apply(_orientation(choices, judge := Orientation(data)))
    if tried:
        choices.apply({"meta_distiller": {"backbone": tried[0].name, "blocks": tried[0].blocks}})
    # Published networks are trained to ignore which way a thing faces.
    if (tried and tried[0].images and _are_blind(tried, data)) or (
        not choices.settings["data"]["flip"] and judge.tells_classes_apart()
    ):
        log.info("Frozen networks miss what tells these classes apart, so whole networks are trained.")
        return _with_whole_networks(choices, data)
    choices.apply({"data": {"image_size": tried[0].size}} if tried else {})
    choices.apply(_sources(choices.settings))
    choices.apply(_heads(choices))
    if _has_no_test_split(choices, data):
        choices.apply({"data": {"test_share": 0.0}})
        data = surveyed_data(choices.settings, like=data)
    if not any(len(data.splits[name]) for name in ("val", "test")):
        choices.apply({"baseline": False})  # nothing could compare it with the student
    if tried and not _says_how_to_train(chosen) and _leaves_nothing_to_gain(tried[0], data):
        log.info("Frozen, the student leaves nothing to gain from training its layers.")
        choices.apply(merged(_HEAD_ALONE, _NO_SOURCES))
        choices.apply({"meta_distiller": {"self_train": not _is_faultless(tried[0], data)}})
        return choices.settings, data
    found = survey(data)
    for rule in (_remixes, _steps):
        choices.apply(rule(found, choices.settings))
    if not _says_how_to_train(chosen) and not share_of_training(data.training_set().labels):
        log.info(
            "The classes are so uneven that trained layers would miss the small ones, so they stay frozen."
        )
        choices.apply(_HEAD_ALONE)
    return choices.settings, data


def in_brief(settings: Settings) -> str:
    data, student = settings["data"], settings["meta_distiller"]
    named = f"The student is {student['backbone']} at {data['image_size']} px."
    if student["lr_by_depth"] == [0]:
        return f"{named} Only its head is fitted."
    length = f"{student['epochs']} epochs" if student["epochs"] else f"{student['steps']} steps"
    return (
        f"{named} It trains for {length} at a learning rate of {student['lr']:g}, with {student['remixes']} "
        f"remixes; data.flip is {str(data['flip']).lower()} and data.rotate is {str(data['rotate']).lower()}."
    )


def _asks_for_whole_networks(choices: Choices) -> bool:
    student, teacher = choices.settings["meta_distiller"], choices.chosen.get("teacher") or {}
    is_random = not student["pretrained"] or (
        student["backbone"] == BUILT_IN and choices.given("meta_distiller", "backbone")
    )
    has_own_teachers = choices.given("teacher", "backbone", "pretrained", "frozen_at") and not teacher.get(
        "frozen_at"
    )
    return is_random or has_own_teachers or student["start_from_teachers"] or not student["start_from_probe"]


def _with_whole_networks(choices: Choices, data: ImageDataModule | None) -> tuple[Settings, ImageDataModule]:
    choices.apply(whole_networks.RECIPE)
    if not (choices.settings["max_ms"] or choices.settings["max_mb"]):
        choices.apply({"meta_distiller": {"backbone": "resnet18"}})  # the default budget, to the letter
    elif not data and (shortlist := students.shortlist(choices.settings, choices.chosen)):
        choices.apply({"meta_distiller": {"backbone": shortlist[0].name, "blocks": shortlist[0].blocks}})
    choices.apply(whole_networks.student_settings(choices.settings))
    choices.apply(_sources(choices.settings, frozen=False))
    if not data:
        # A guess from the files' headers, so that they are decoded at the right size at once.
        choices.apply(
            whole_networks.data_settings(Survey(0, 0, listed_side(choices.settings)), choices.settings)
        )
        choices.apply(_orientation(choices, Orientation(data := surveyed_data(choices.settings))))
    found = survey(data)
    for rule in (whole_networks.data_settings, whole_networks.lengths, whole_networks.remixes):
        choices.apply(rule(found, choices.settings))
    choices.apply(whole_networks.rates(choices.settings))
    return choices.settings, data


def _are_blind(tried: list[students.Candidate], data: ImageDataModule) -> bool:
    classes = min(len(data.class_names), students.TRIED_CLASSES)
    above_chance = mean(own.held_out or 0 for own in tried) - 1 / classes
    # A class of one or two images is missed when held out, however well the network sees it.
    return _class_sizes(data).min() >= LEAST_PER_CLASS and above_chance < _BLIND * (1 - 1 / classes)


def _has_no_test_split(choices: Choices, data: ImageDataModule) -> bool:
    """Cross-validation then gives the accuracy. `per_class` leaves images over, which may as well test."""
    is_listed = any(image.entry.split == "test" for image in data.store.images)
    return not (is_listed or choices.settings["data"]["per_class"] or choices.given("data", "test_share"))


def _class_sizes(data: ImageDataModule) -> np.ndarray:
    train = data.splits["train"]
    return np.bincount(train.labels[train.counted])


def _says_how_to_train(chosen: Settings) -> bool:
    given = {key for section in ("teacher", "merger", "meta_distiller") for key in chosen.get(section) or ()}
    return bool(given - {"backbone", "blocks", "cache_gb", "self_train"} or chosen.get("teachers"))


def _leaves_nothing_to_gain(best: students.Candidate, data: ImageDataModule) -> bool:
    return best.is_foundation or _is_faultless(best, data)


def _is_faultless(best: students.Candidate, data: ImageDataModule) -> bool:
    # Validation images are a sign of a sweep, which needs the sources.
    return best.held_out == 1 and best.images >= _CONVINCING and not len(data.splits["val"])


def without_teachers(settings: Settings, given: Settings) -> Settings:
    """Turns off what only teachers could give, unless it was asked for."""
    own = {"beta": 0.0} | ({} if settings["meta_distiller"]["external"] else {"soft_labels": 0.0})
    return _left_open({"meta_distiller": own}, given)


def _sources(settings: Settings, frozen: bool = True) -> Settings:
    """Heads stand on the external network and the student's own."""
    student = settings["meta_distiller"]
    if not settings["teachers"]:
        return without_teachers(settings, {})
    if not frozen:
        return {}
    sizes = {student["backbone"]: settings["data"]["image_size"]}
    if student["external"] and student["external_pretrained"] and isinstance(student["external_size"], int):
        sizes = {student["external"]: student["external_size"]} | sizes
    return {"teacher": {"backbone": list(sizes), "frozen_at": list(sizes.values())}}


def _heads(choices: Choices) -> Settings:
    """One on each network does as well as bags, which a user gets by saying how to draw them."""
    if not choices.settings["teachers"]:
        return {}
    if choices.given("teacher", "bag_size", "ensemble"):
        return {"teachers": _BAGS, "teacher": {"first_takes_all": False}}
    return {"teachers": len(choices.settings["teacher"]["frozen_at"])}


def _remixes(found: Survey, settings: Settings) -> Settings:
    """Remixes make up for missing images."""
    enough = _ENOUGH_IMAGES["cuda" if uses_cuda(settings["trainer"]) else "cpu"]
    most = settings["data"]["batch_size"] * (settings["meta_distiller"]["steps"] or enough) // 2
    return {
        "meta_distiller": {
            "remixes": between(
                0, max(enough - found.labelled - found.unlabelled, enough / 2 - found.unlabelled), most
            )
        }
    }


def _steps(found: Survey, settings: Settings) -> Settings:
    student = settings["meta_distiller"]
    least, most = _STEPS["cuda" if uses_cuda(settings["trainer"]) else "cpu"]
    images = found.labelled + found.unlabelled + student["remixes"]
    steps = between(least, _PASSES * images / settings["data"]["batch_size"], most)
    return {"meta_distiller": {"steps": steps, "lr": learning_rate(student, settings["data"]["image_size"])}}


def _orientation(choices: Choices, judge: Orientation) -> Settings:
    """Mirror, and in the default recipe turn, where a pretrained network finds that it changes no label."""
    rules = {"flip": judge.allows_mirroring, "rotate": judge.allows_turning}
    return {"data": {key: rules[key]() for key in _judged(choices)}}


def _judged(choices: Choices) -> list[str]:
    settings = choices.settings
    may_download = any(settings[section]["pretrained"] for section in ("teacher", "meta_distiller"))
    keys = ["flip", "rotate"] if settings["recipe"] == "default" else ["flip"]
    return [key for key in keys if may_download and not choices.given("data", key)]


def _left_open(found: Settings, given: Settings) -> Settings:
    return {
        key: _left_open(value, given.get(key) or {})
        if isinstance(value, dict) and key != "backbone_args"
        else value
        for key, value in found.items()
        if (isinstance(value, dict) and key != "backbone_args")
        or (key not in given and not (key == "steps" and given.get("epochs")))
    }
