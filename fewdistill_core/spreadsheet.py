"""Users' names in CSV output."""

import re

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def as_typed(cell: str) -> str:
    """Undoes `as_text`, whether or not a spreadsheet has kept the apostrophe."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell
