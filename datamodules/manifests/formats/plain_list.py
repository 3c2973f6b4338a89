"""Lines without a header, each an image's path and then its label, as Caffe and MMPreTrain have them."""

import re

from datamodules.manifests.columns import Grid
from fewdistill_core.images.finding import IMAGE_SUFFIXES

_LINE = re.compile(
    rf"""\s*"?(.+?(?:{"|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))}))"?(?:([\s,;|])(.*))?""", re.IGNORECASE
)


def read_plain_list(text: str) -> Grid | None:
    """None for any other text. Several further columns go by their numbers."""
    lines, rows = enumerate(text.split("\n"), 1), {}
    for number, line in ((number, line) for number, line in lines if line.strip(" \t,;")):
        if not (match := _LINE.fullmatch(line)):
            return None
        path, gap, rest = match.groups("")
        mark = next((character for character in (gap + rest).lstrip(" ")[:1] if character in ",;|\t"), None)
        cells = (gap + rest).strip(f" {mark}").split(mark) if mark else rest.split()
        rows[number] = [path, *(cell.strip(' "') for cell in cells)]
    width = max(map(len, rows.values()), default=0)
    return Grid(["path", *(["label"] if width == 2 else map(str, range(2, width + 1)))], rows) if rows else None
