"""What labels mean. Each kind of task has a file."""

from pkgutil import resolve_name

from fewdistill_core.errors import FewdistillError, require
from fewdistill_core.tasks.inspection import Inspection
from fewdistill_core.tasks.one_label import OneLabel
from fewdistill_core.tasks.several_labels import SeveralLabels
from fewdistill_core.tasks.task import Task

ONE_LABEL = OneLabel()
INSPECTION, SEVERAL_LABELS = "inspection", "several_labels"
__all__ = ["INSPECTION", "ONE_LABEL", "SEVERAL_LABELS", "Task", "task_named"]


def task_named(name: str, good: str | None = None) -> Task:
    """`one_label`, `inspection`, `several_labels`, or the import path of a subclass of `Task`."""
    if good or name == INSPECTION:
        return Inspection(good or "")
    try:
        kind = {"one_label": OneLabel, SEVERAL_LABELS: SeveralLabels}.get(name) or resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FewdistillError(f"Cannot import the task {name!r}: {error}.") from error
    require(isinstance(kind, type) and issubclass(kind, Task), f"{name!r} is no subclass of Task.")
    return kind()
