"""Label Studio's JSON and JSON-MIN exports of choices."""

from collections.abc import Iterator
from typing import Any

from datamodules.manifests.columns import Grid, roles_of
from fewdistill_core.label_sets import NONE


def read_label_studio(tasks: list[dict[str, Any]]) -> Grid:
    """A row for each annotation, with a column for each of the task's data and each `Choices` tag."""
    results = [result for task in tasks for made in task.get("annotations", ()) for result in _choices(made)]
    tags = {result["from_name"] for result in results}
    # Where several may be chosen, choosing none is an answer.
    blank = {result["from_name"]: NONE for result in results if result["value"]["choices"][1:]}
    records = [
        record for task in tasks for record in (_annotations(task, blank) if "data" in task else [_short(task)])
    ]
    headings = list(dict.fromkeys(key for record in records for key in record))
    rows = {number: [record.get(key, "") for key in headings] for number, record in enumerate(records, 1)}
    if len(tags) == 1:  # whatever the project calls it, and though the task's data has a label of its own
        roles = zip(headings, roles_of(headings), strict=True)
        headings = [
            "label" if key in tags else f"data_{key}" if role == "label" else key for key, role in roles
        ]
    return Grid(headings, rows)


def _annotations(task: dict[str, Any], blank: dict[str, str]) -> Iterator[dict[str, str]]:
    """A skipped task has no label, and a model's predictions are none."""
    made = task.get("annotations", ())
    done = [each for each in made if not each.get("was_cancelled") and (blank or _choices(each))]
    for annotation in [each for each in done if each.get("ground_truth")] or done or [{}]:
        chosen = {result["from_name"]: result["value"] for result in _choices(annotation)}
        yield _short(task["data"] | (blank if annotation else {}) | chosen)


def _choices(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    return [result for result in annotation.get("result", ()) if result["type"] == "choices"]


def _short(values: dict[str, Any]) -> dict[str, str]:
    return {
        key: " + ".join(sorted(value["choices"]))
        if isinstance(value, dict) and "choices" in value
        else str(value)
        for key, value in values.items()
        if value is not None
    }
