"""Settings checked against the typed signatures that define them, and completed with their defaults."""

import json
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from datamodules import ImageDataModule
from datamodules.detect import datamodule_for
from fewdistill.settings.overrides import SHORT_NAMES, Settings
from fewdistill_core.errors import FewdistillError, require, require_at_least, suggestion
from lightning_modules import Merger, MetaDistiller, Teacher

STAGES: dict[str, type] = {"teacher": Teacher, "merger": Merger, "meta_distiller": MetaDistiller}
MAX_TEACHERS = 1000


@dataclass
class General:
    """
    Args:
        recipe: The set of defaults that the other settings start from.
        seed: Fixes splits, bags, initial weights and augmentation.
        teachers: J, the number of teachers.
        workers: Teachers trained side by side. Unset, one per GPU, or per core up to eight.
        checkpoint_seconds: The time between checkpoints.
        baseline: Have `run` also train the student on the labels alone, and show the gain.
        report: End with report.html.
        reuse: Another run, whose settings to start from and whose teachers, merger and cache to read.
    """

    recipe: str = "quick"
    seed: int = 0
    teachers: int = 5
    workers: int | None = None
    checkpoint_seconds: float = 60.0
    baseline: bool = False
    report: bool = True
    reuse: str | None = None

    def __post_init__(self) -> None:
        require(
            0 <= self.teachers <= MAX_TEACHERS,
            f"teachers is {self.teachers}; it must be from 0 to {MAX_TEACHERS}.",
        )
        require(0 <= self.seed < 2**32, f"seed is {self.seed}; it must be from 0 to {2**32 - 1}.")
        require_at_least(1, "run", workers=self.workers)


@dataclass
class Wandb:
    """
    Args:
        project: Log to this W&B project. Unset, nothing connects.
        entity: The team or user that owns it.
        group: What groups this run's stages; by default it is named after the folder.
        artifacts: Upload each stage's artifact, with its lineage.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    artifacts: bool = False


def class_of(section: str, values: Settings) -> type:
    """The class that a section configures: its `class_path`, or else the usual one."""
    usual = STAGES.get(section, ImageDataModule)
    if not values.get("class_path"):
        return datamodule_for(values["source"]) if section == "data" else usual
    found = import_class(values["class_path"])
    require(issubclass(found, usual), f"{section}.class_path must be a subclass of {usual.__name__}.")
    return found


def import_class(class_path: str) -> type:
    shipped = {stage.__name__: stage for stage in STAGES.values()}
    try:
        found = shipped.get(class_path) or resolve_name(class_path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise FewdistillError(f"Cannot import the class_path {class_path!r}: {error}.") from error
    require(isinstance(found, type), f"The class_path {class_path!r} is not a class.")
    return found


def instantiate(section: str, values: Settings, **extra: Any) -> Any:
    return class_of(section, values)(**init_args(values), **extra)


def init_args(values: Settings) -> Settings:
    return {key: value for key, value in values.items() if key != "class_path"}


def complete(settings: Settings) -> Settings:
    """Every setting, typed and with its default filled in; or an error that names the wrong one."""
    sections = ["data", *STAGES, "trainer", "wandb"]
    for section in sections:
        require(
            isinstance(settings.get(section) or {}, dict), f"{section} is a section; set {section}.KEY instead."
        )
    general = {key: value for key, value in settings.items() if key not in sections}
    result = checked(General, general, "", also_known=[*sections, *SHORT_NAMES])
    General(**result)
    for section in ("data", *STAGES):
        values = settings.get(section) or {}
        found = class_of(section, values)
        custom = (
            {"class_path": values["class_path"]}
            if values.get("class_path") and found not in STAGES.values()
            else {}
        )
        result[section] = custom | checked(found, init_args(values), f"{section}.")
        instantiate(section, result[section])  # constructors check ranges, and do nothing else
    del result["data"]["seed"]
    return result | {
        "trainer": settings.get("trainer") or {},
        "wandb": checked(Wandb, settings.get("wandb") or {}, "wandb."),
    }


def checked(schema: type, values: Settings, prefix: str, also_known: list[str] | None = None) -> Settings:
    parser = parser_for(schema)
    result = parser.get_defaults().as_dict()
    for key, value in values.items():
        require(
            key in result, f"Unknown setting {prefix}{key}.{suggestion(key, [*result, *(also_known or [])])}"
        )
        result[key] = _typed(parser, key, value, prefix)
    return result


def _typed(parser: ArgumentParser, key: str, value: Any, prefix: str) -> Any:
    action = next(action for action in parser._actions if action.dest == key)
    choices = getattr(action, "_typehint", None)
    if isinstance(value, str) and repr(value.lower()) in str(choices):
        value = value.lower()
    elif value is False and "'off'" in str(choices):  # YAML reads a bare `off` as false
        value = "off"
    require(
        value is not None or "None" in str(choices) or "Optional" in str(choices),
        f"{prefix}{key} needs a value.",
    )
    try:
        return parser.parse_object({key: value}).as_dict()[key]
    except ArgumentError as error:
        expected = (
            getattr(choices, "__name__", "")
            if isinstance(choices, type)
            else str(choices).replace("typing.", "")
        )
        raise FewdistillError(f"{prefix}{key} is {value!r}, which is not of type {expected}.") from error


@cache
def parser_for(schema: type) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(schema)
    return parser


def describe() -> str:
    """Every setting with its class default, which a recipe may replace, and its docstring."""
    lines = []
    for section, schema in {"": General, "data": ImageDataModule, **STAGES, "wandb": Wandb}.items():
        for action in parser_for(schema)._actions:
            name = f"{section}.{action.dest}".lstrip(".")
            if action.dest != "help" and name not in SHORT_NAMES:
                lines.append(f"--{name} {json.dumps(action.default)}\n    {action.help}")
    return "\n".join([*lines, "--trainer.KEY\n    Any argument of Lightning's Trainer."])
