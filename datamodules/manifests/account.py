"""Accounting for every column of a label file: each is used, is known to be harmless, or stops the run."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from datamodules.entries import GUESS_COLUMN, OFFERED_COLUMN
from datamodules.manifests.cells import listed_in
from datamodules.manifests.columns import ANNOTATOR, CONFIDENCE, LABEL_NAMES, UNANNOTATED, is_bookkeeping
from datamodules.manifests.groups import is_group_heading, is_site_heading
from datamodules.manifests.labels import Labels
from datamodules.manifests.reading import Reading, column_name, flag
from datamodules.manifests.table import Table
from datamodules.manifests.ticks import holds_ticks
from fewdistill_core.errors import bullets, some

_OUR_COLUMNS = {GUESS_COLUMN, "guess", "familiar"}  # only the page, audit, suggest and predict write these
_ROLES = {"path": "the image", ANNOTATOR: "who labelled it"}
_OUR_ROLES = dict.fromkeys((GUESS_COLUMN, OFFERED_COLUMN), "whether it may score the model")
_DESCRIPTIVE = re.compile(
    r"(?:\w+_)?(?:age|sex|gender|date|time|timestamp|datetime|year|lat(?:itude)?|lon(?:gitude)?|mask(?:_path)?)"
    r"|source|author|photographer|rights_holder|view_position|frontal/lateral|ap/pa|follow-up_#|original_?image.*"
    r"|(?:height|y)\]|[xy]_?(?:min|max)|frame_num|seq_num_frames|track_id|keyframe"
)
_DOUBT = re.compile(rf"(?:\w+_)?(?:{CONFIDENCE}|conf|score|prob(?:ability)?|certainty)")
_MEASUREMENT = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*")
_DISTINCT = 0.8  # values per image, from which a column holds ids or free text
_SHOWN = 5


def is_ours(table: Table) -> bool:
    """Whether fewdistill wrote it. Its other columns are then known, or the user's notes."""
    return bool(_OUR_COLUMNS & table.headings.keys())


def roles_beside_labels(table: Table, splits: list[str], reading: Reading) -> dict[str, str]:
    """What a manifest's further columns are read as."""
    roles, named = dict.fromkeys(splits, "the split"), column_name(reading.group_column or "")
    for column, heading in table.headings.items():
        if column_name(heading) == named or (named == "auto" and is_group_heading(column)):
            roles.setdefault(column, "a group")
        elif is_site_heading(column):
            roles.setdefault(column, "the site, for the accuracy by site")
        elif is_group_heading(column):
            roles.setdefault(column, "not used")
    return roles


def account_of(
    table: Table, labels: Labels, roles: Mapping[str, str] | None, file: Path, reading: Reading
) -> str:
    """Say what each column is read as, or stop at those that could matter.

    `roles` are those of a manifest's further columns. A `--labels` file can give none.
    """
    by_role, unexplained = defaultdict(list), {}
    known = _ROLES | (_OUR_ROLES if is_ours(table) else {}) | dict(roles or {})
    for column, heading in table.headings.items():
        role = known.get(column)
        if heading in labels.columns:
            role = "the labels" if labels.checked_for or reading.multi_label else "the class"
        if not (role or reading.ignores(heading) or is_ours(table)):
            cells = {line: _plain(row[column]) for line, row in table.rows.items()}
            if not _is_harmless(column, cells, table, labels, reading):
                unexplained[heading] = sorted(set(cells.values()) - {""})
        by_role[role or "not used"].append(heading)
    if unexplained:
        _ask(unexplained, file, reading, roles is not None)
    lines = (f"{some(headings, 20)}: {role}" for role, headings in by_role.items())
    return f"The columns of {file.name} are read as:{bullets(lines)}"


def _plain(cell: str) -> str:
    names = listed_in(cell)
    return cell.replace(UNANNOTATED, "") if names is None else " + ".join(names)


def _is_harmless(column: str, cells: dict[int, str], table: Table, labels: Labels, reading: Reading) -> bool:
    """Whether it can be no other label, no group and no reason to leave rows out."""
    values = set(cells.values())
    if _DOUBT.fullmatch(column):
        return values <= {"", "1", "1.0", "100"}
    is_overruled = reading.label_column and column.removeprefix("other_") in LABEL_NAMES
    if is_bookkeeping(column) or _DESCRIPTIVE.fullmatch(column) or is_overruled:
        return True
    images = len({row["path"] for row in table.rows.values()})
    is_measured = 2 * sum(bool(_MEASUREMENT.fullmatch(value)) for value in values) > len(values)
    pairs = {(labels.cells[line], cell) for line, cell in cells.items()}
    follows_label = len(pairs) == len({label for label, _ in pairs})
    return follows_label or is_measured or len(values) > _DISTINCT * images


def _ask(unexplained: dict[str, list[str]], file: Path, reading: Reading, takes_roles: bool) -> None:
    options = {}
    for heading, values in list(unexplained.items())[:_SHOWN]:
        if _DOUBT.fullmatch(column_name(heading)) or not takes_roles:
            continue
        options[flag("label_column", heading)] = "if that is the label to learn"
        if holds_ticks(values, reading) and not reading.multi_label:
            options["--multi_label true"] = "if every column of ones and zeros is a label"
        options[flag("group_column", heading)] = "if images that share its value must not be split"
    options[flag("ignore_columns", ",".join([*reading.ignore_columns, *unexplained]))] = (
        "if every row's label holds, whatever they say; first delete any rows for which it does not"
    )
    lines = (f"{heading}: {some(values, _SHOWN)}" for heading, values in unexplained.items())
    reading.ask(f"These columns of {file} could change what should be learnt:{bullets(lines, 20)}", options)
