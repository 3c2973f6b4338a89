"""Whole runs on data that a careless default gets wrong."""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

from support.commands import TINY, manifest
from support.pictures import save, scene

LONGER = (
    *("--image_size", 32, "--data.batch_size", 32, "--teachers", 0, "--meta_distiller.beta", 0),
    *("--meta_distiller.steps", 150, "--meta_distiller.backbone_args", "{width: 8}"),
)


def balanced_accuracy(cli, root, sizes, draw):
    labels = [
        (split, label) for split, counts in sizes.items() for label in (0, 1) for _ in range(counts[label])
    ]
    for number, (split, label) in enumerate(labels):
        save(draw(number, label), root / "data" / split / str(label) / f"{number}.png")
    cli("run", "--data", root / "data", "--out", root / "run", *TINY, *LONGER)
    student = manifest(root / "run" / "student")
    assert student["images"]["test"] == sum(sizes["test"])
    return student["metrics"]["test_balanced_accuracy"]


def test_a_mark_at_the_edge_of_a_wide_frame_is_found(cli, tmp_path):
    def draw(number, is_marked):
        image = ImageEnhance.Brightness(scene(number, (128, 72))).enhance(0.5)
        x, y = 114 * (number % 2), np.random.default_rng(number).integers(58)
        ImageDraw.Draw(image).rectangle([x, y, x + 13, y + 13], "white" if is_marked else None, width=0)
        return image

    assert balanced_accuracy(cli, tmp_path, {"train": (40, 40), "test": (30, 30)}, draw) >= 0.9


def test_a_class_that_is_thirty_times_rarer_is_learnt(cli, tmp_path):
    def draw(number, is_rare):
        return Image.blend(scene(number), Image.new("RGB", (48, 48), ("blue", "red")[is_rare]), 0.15)

    assert balanced_accuracy(cli, tmp_path, {"train": (240, 8), "test": (30, 30)}, draw) >= 0.85
