"""The `fewdistill` command. Each command imports what it needs, so that `--help` answers at once."""

import gc
import sys
import tempfile
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fewdistill.exits import exit_status

if TYPE_CHECKING:
    from fewdistill.runs.folder import Run

_RUN_FLAGS = """\
settings:
  --data PATH           a folder of class folders, a CSV manifest, cub200 or cifar10 (default: built-in digits)
  --recipe NAME         default (with --data), quick (without) or paper
  --config FILE         settings in YAML or JSON; may be repeated
  --seed N              fixes splits, bags, initial weights and augmentation
  --per_class N         labelled images per class
  --classes N           use the first N classes
  --image_size N        the student's input, in pixels
  --teachers J          the number of teachers
  --student NAME        small_resnet or a timm name
  --external NAME       a strong network to learn from too: a timm name, a Hugging Face repository or a folder
  --unlabelled DIR      further images, without labels
  --baseline BOOL       also train the student on the labels alone, and show the gain (default recipe: true)
  --skip_unreadable     leave out images that cannot be read
  --SECTION.KEY VALUE   any other, such as --meta_distiller.beta 0.5; `fewdistill settings` lists them
"""
_STAGE_FLAGS = f"""\
stage:
  --config FILE         configs/teacher.yaml, configs/merger.yaml or configs/meta_distiller.yaml
  --out RUN             the run's folder, where earlier stages left their settings and artifacts
  --bag N               which teacher, from 0
  --model.KEY VALUE     a setting of this stage
  --trainer.KEY VALUE   any argument of Lightning's Trainer, for this job alone
  --print_config        show LightningCLI's resolved config, and stop

{_RUN_FLAGS}"""
_COMPARE_FLAGS = f"""\
comparison:
  --methods LIST        such as '[scratch, kd, ensemble]'; by default, all
  --seeds N             how many seeds, counting up from --seed
  --per_class LIST      one size or several, such as '[100, 200]'
  --variants.METHOD.SECTION.KEY VALUE   a setting for one method alone

{_RUN_FLAGS}"""
_RESOURCES = {
    "partition": "gpu",
    "account": "lab",
    "gpus": "1",
    "cpus": "4",
    "mem": "16G",
    "nodes": "1",
    "time": "2:00:00",
}
_STAGE_COMMANDS = {
    "fit": "train one stage (LightningCLI)",
    "validate": "validate one finished stage (LightningCLI)",
    "test": "test one finished stage (LightningCLI)",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and not options.takes_settings:
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    return exit_status(lambda: options.action(options, rest))


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "fewdistill", description="Image classification with few labels.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(
        name: str, action: Callable[[Namespace, list[str]], None], summary: str, flags: str = ""
    ) -> ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=flags,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(action=action, takes_settings=bool(flags))
        if flags in (_RUN_FLAGS, _COMPARE_FLAGS):
            command.add_argument(
                "--out", type=Path, required=name != "fetch", metavar="RUN", help="the run's folder"
            )
        return command

    add("run", _run, "train the teachers, the merger and the student", _RUN_FLAGS)

    predict = add("predict", _predict, "classify images; CSV on stdout")
    predict.add_argument(
        "--model", type=Path, required=True, metavar="RUN", help="a run's or a student's folder"
    )
    predict.add_argument(
        "--images", type=Path, required=True, nargs="+", metavar="PATH", help="files or folders"
    )
    predict.add_argument("--top_k", type=int, default=1, metavar="K", help="list the K likeliest classes")
    predict.add_argument(
        "--skip_unreadable", action="store_true", help="succeed even if some files cannot be read"
    )

    export = add("export", _export, "write the student as an ONNX file or a timm folder")
    export.add_argument(
        "--model", type=Path, required=True, metavar="RUN", help="a run's or a student's folder"
    )
    export.add_argument("--format", choices=["onnx", "timm"], default="onnx")
    export.add_argument("--out", type=Path, required=True, metavar="PATH", help="the file or folder to write")
    export.add_argument("--force", action="store_true", help="replace files that fewdistill did not write")

    add("compare", _compare, "run several methods on identical splits", _COMPARE_FLAGS)
    add("report", _report, "rebuild report.html").add_argument("run", type=Path, metavar="RUN")

    submit = add("submit", _submit, "queue a run's missing stages as SLURM jobs", _RUN_FLAGS)
    for resource, example in _RESOURCES.items():
        submit.add_argument(
            f"--{resource}",
            action="append",
            default=[],
            metavar="[STAGE=]VALUE",
            help=f"such as {example}, or teacher={example}",
        )
    submit.add_argument("--dry_run", action="store_true", help="print the sbatch scripts, and write nothing")

    add("status", _status, "show what is done, running or failed").add_argument("run", type=Path, metavar="RUN")
    add("fetch", _fetch, "download a run's data and weights, for nodes without a network", _RUN_FLAGS)
    add("settings", _settings, "list every setting, with its meaning and default")
    for name, summary in _STAGE_COMMANDS.items():
        add(name, _stage, summary, _STAGE_FLAGS)
    return parser


def _import_training() -> None:
    """The libraries' objects last as long as the process, so the garbage collector need never walk them."""
    if "pytorch_lightning" in sys.modules:
        return
    gc.disable()
    try:
        import fewdistill.training.pipeline  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def _resolve(out: Path, flags: list[str]) -> "Run":
    from fewdistill.settings.overrides import parse_flags

    overrides = parse_flags(flags)  # first, so that a bad file is refused before PyTorch loads
    _import_training()
    from fewdistill.runs.folder import Run

    return Run.resolve(out, overrides)


def _run(options: Namespace, flags: list[str]) -> None:
    run = _resolve(options.out, flags)
    from fewdistill.training.pipeline import train

    print(train(run))


def _compare(options: Namespace, flags: list[str]) -> None:
    from fewdistill.settings.overrides import parse_flags

    overrides = parse_flags(flags)
    _import_training()
    from fewdistill.comparing.comparison import compare
    from fewdistill.comparing.plan import Plan

    print(compare(Plan.resolve(options.out, overrides)))


def _report(options: Namespace, _: list[str]) -> None:
    from fewdistill.reporting import write_report

    print(f"The report is {write_report(options.run)}.")


def _stage(options: Namespace, flags: list[str]) -> None:
    _import_training()
    from fewdistill.commands.stage import run_stage

    run_stage(options.command, flags)


def _predict(options: Namespace, _: list[str]) -> None:
    from fewdistill.commands.predict import predict

    predict(options.model, options.images, options.top_k, options.skip_unreadable)


def _export(options: Namespace, _: list[str]) -> None:
    from fewdistill.commands.export import export

    print(export(options.model, options.format, options.out, options.force))


def _submit(options: Namespace, flags: list[str]) -> None:
    from fewdistill.slurm.submit import submit

    resources = {name: getattr(options, name) for name in _RESOURCES}
    print(submit(_resolve(options.out, flags), resources, flags, options.dry_run))


def _status(options: Namespace, _: list[str]) -> None:
    from fewdistill.slurm.status import status_table

    print(status_table(options.run))


def _fetch(options: Namespace, flags: list[str]) -> None:
    from fewdistill.training.pipeline import check

    with tempfile.TemporaryDirectory() as no_run:
        check(_resolve(options.out or Path(no_run), flags))
    print("The data and the weights are here. On nodes without a network, set HF_HUB_OFFLINE=1.")


def _settings(_options: Namespace, _flags: list[str]) -> None:
    from fewdistill.settings.schema import describe

    print(describe())
