"""Small image sets whose classes differ in colour."""

import numpy as np
from PIL import Image

COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (200, 50, 40)}


def picture(label, number, size=24):
    noise = np.random.default_rng([number, *COLOURS[label]]).integers(-40, 40, (size, size, 3))
    return Image.fromarray((noise + COLOURS[label]).astype(np.uint8))


def scene(number, size=(48, 48)):
    """Soft patches of colour, unlike every other number's."""
    return Image.fromarray(np.random.default_rng(number).integers(30, 226, (6, 6, 3), np.uint8)).resize(size)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def class_folders(root, counts=None, first=0):
    for label, count in (counts or dict.fromkeys(COLOURS, 10)).items():
        for number in range(first, first + count):
            save(picture(label, number), root / label / f"{label}{number}.png")
    return root
