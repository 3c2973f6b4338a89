"""CVAT's XML for images. An image's class is its tag."""

from pathlib import Path
from xml.etree import ElementTree

from datamodules.entries import split_named
from datamodules.manifests.columns import Grid, NoLabels


def read_cvat(file: Path) -> Grid:
    """A project's export keeps each subset's images in a folder of that name."""
    root, rows = ElementTree.parse(file).getroot(), {}
    if root.find("image/tag") is None:
        raise NoLabels(
            f"{file} has no image with a tag. Tag the images in CVAT, and export as 'CVAT for images'."
        )
    for number, image in enumerate(root.iterfind("image"), 1):
        name, subset = image.attrib["name"], image.get("subset", "")
        path = f"images/{subset}/{name}" if (file.parent / "images" / subset / name).is_file() else name
        tags = sorted({tag.attrib["label"] for tag in image.iterfind("tag")})
        rows[number] = [path.replace("//", "/"), " + ".join(tags), split_named(subset) or ""]
    return Grid(["path", "label", "split"], rows)
