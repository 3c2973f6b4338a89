"""scikit-learn's handwritten digits, which need no download."""

import numpy as np

from datamodules.base import ImageDataModule
from datamodules.entries import Entry


class DigitsDataModule(ImageDataModule):
    """1,797 images of 8 by 8 pixels (Alpaydin and Kaynak, 1998)."""

    def list_images(self) -> list[Entry]:
        from sklearn.datasets import load_digits  # slow to import, and only this data needs it

        digits = load_digits()
        pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
        return [
            Entry(f"digit {number}", str(label), "train", image)
            for number, (image, label) in enumerate(zip(pixels, digits.target, strict=True))
        ]
