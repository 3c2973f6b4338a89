"""The `fit`, `validate` and `test` commands: sort the arguments into the run's settings and this job's own."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from fewdistill.runs.folder import Run
from fewdistill.runs.jobs import STUDENT, Job
from fewdistill.runs.results import finished_baseline
from fewdistill.settings.overrides import parse_flags
from fewdistill.settings.resolve import place_model, stored_settings
from fewdistill.settings.schema import MAX_TEACHERS
from fewdistill.training.pipeline import finish
from fewdistill.training.stage_cli import StageCLI
from fewdistill.training.tracking import in_sweep
from fewdistill_core.errors import FewdistillError, require

_LIGHTNING_KEYS = ("ckpt_path", "verbose", "weights_only")  # which --print_config writes too
_LIGHTNING_FLAGS = tuple(
    f"--{key}" for key in (*_LIGHTNING_KEYS, "trainer", "print_config", "model.help", "data.help")
)
_STAGE_LENGTHS = ("--trainer.max_steps", "--trainer.max_epochs")


def run_stage(command: str, arguments: Sequence[str]) -> None:
    ours, lightnings = _sort(arguments)
    overrides = parse_flags(ours)
    out, bag = overrides.pop("out", None), overrides.pop("bag", 0)
    for key in _LIGHTNING_KEYS:
        if (value := overrides.pop(key, None)) is not None:
            lightnings = [f"--{key}", str(value), *lightnings]
    section = place_model(overrides)[0]
    if section is None:
        raise FewdistillError(
            "Name the stage: --config configs/teacher.yaml, merger.yaml or meta_distiller.yaml."
        )
    require(out or "--print_config" in lightnings, "Give the run's folder as --out.")
    require(
        type(bag) is int and 0 <= bag < MAX_TEACHERS and (section == "teacher" or not bag),
        f"--bag is {bag}; it numbers a teacher, from 0 to {MAX_TEACHERS - 1}.",
    )
    run, job = Run.resolve(Path(str(out or ".")), overrides), Job(section, bag)
    if section == "teacher":
        run.settings["teachers"] = max(run.settings["teachers"], bag + 1)
    # One job's devices and loggers are not the run's.
    lightnings = ["--trainer", json.dumps(run.settings["trainer"]), *lightnings]
    run.settings["trainer"] = stored_settings(run.folder).get("trainer", {})
    cli = StageCLI(run, job, command, lightnings, announce=True)
    if command == "fit" and cli.trainer.is_global_zero:
        print(finish(run) if job == STUDENT else _one_line(run, job))
        if job == STUDENT and run.settings["baseline"] and not (in_sweep() or finished_baseline(run)):
            print(f"`fewdistill run --out {shlex.quote(str(run.folder))}` adds the baseline.")


def _sort(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    ours: list[str] = []
    lightnings: list[str] = []
    side = ours
    for argument in arguments:
        if argument.startswith("--") or argument == "-c":
            side = (
                lightnings
                if argument.startswith(_LIGHTNING_FLAGS) and not argument.startswith(_STAGE_LENGTHS)
                else ours
            )
        side.append(argument)
    return ours, lightnings


def _one_line(run: Run, job: Job) -> str:
    accuracy = run.artifact(job).manifest["metrics"].get("oob_accuracy")
    return f"The {job.kind} is in {run.home(job)}" + (
        "." if accuracy is None else f"; {accuracy:.1%} out of bag."
    )
