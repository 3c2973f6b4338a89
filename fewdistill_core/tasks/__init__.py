"""What labels mean. Each kind of task has a file."""

from pkgutil import resolve_name

from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.tasks.inspection import Inspection
from fewdistill_core.tasks.one_label import OneLabel
from fewdistill_core.tasks.task import Task

ONE_LABEL = OneLabel()
INSPECTION = "inspection"
__all__ = ["INSPECTION", "ONE_LABEL", "Task", "task_named"]


def task_named(name: str, good: str | None = None) -> Task:
    """`one_label`, `inspection`, or the import path of a subclass of `Task`."""
    if good or name == INSPECTION:
        return Inspection(good or "")
    try:
        kind = OneLabel if name == "one_label" else resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FewdistillError(f"Cannot import the task {name!r}: {error}.") from error
    require(isinstance(kind, type) and issubclass(kind, Task), f"{name!r} is no subclass of Task.")
    return kind()
