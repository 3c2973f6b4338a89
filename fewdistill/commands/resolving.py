"""What the commands that take a run's settings share."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fewdistill.settings.flags import Flag, overrides_from
from fewdistill.settings.general import General, Shortcuts
from fewdistill_core.errors import require

if TYPE_CHECKING:
    from fewdistill.runs.folder import Run

RunFlags = Annotated[list[Flag], Shortcuts, General]  # the help lists those classes' fields
_COLUMNS = ("label_column", "group_column")


def columns_in(flags: list[Flag]) -> dict[str, Any]:
    """For a command that reads labelled images, but makes no run."""
    for name, _ in flags:
        require(name.removeprefix("--data.") in _COLUMNS, f"Unknown flag {name}. --help lists this command's.")
    return overrides_from(flags).get("data", {})


def resolved_run(out: Path, flags: list[Flag]) -> "Run":
    overrides = overrides_from(flags)  # first, so that a bad file is refused before PyTorch loads
    import_training()
    from fewdistill.runs.folder import Run

    return Run.resolve(out, overrides)


def import_training() -> None:
    """The libraries' objects last as long as the process, so the garbage collector need never walk them."""
    if "pytorch_lightning" in sys.modules:
        return
    gc.disable()
    try:
        import fewdistill.training.pipeline  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
