"""COCO's JSON. An image's class is the category of its annotations."""

from collections import defaultdict
from typing import Any

from datamodules.manifests.columns import Grid


def read_coco(content: dict[str, Any]) -> Grid:
    names = {category["id"]: str(category["name"]) for category in content["categories"]}
    categories = defaultdict(set)
    for annotation in content["annotations"]:
        categories[annotation["image_id"]].add(names[annotation["category_id"]])
    rows = (
        [str(image["file_name"]), " + ".join(sorted(categories[image["id"]]))] for image in content["images"]
    )
    return Grid(["path", "label"], dict(enumerate(rows, 1)))
