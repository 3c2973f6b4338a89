"""What one stage takes from the training split."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass
class Feed:
    stream: str = "student"  # seeds the order and the augmentation
    bag: np.ndarray | None = None
    labels: np.ndarray | None = None  # (images, tasks), in place of the split's own
    views: int = 0
    unlabelled: bool = False  # mix the unlabelled images in
    remixes: int = 0  # and so many remixes with them
    vectors: np.ndarray | None = None  # embeddings by the store's rows, in place of the images
    starts_plain: bool = False  # the first view is the image as it is
    corrects: bool = False  # labels that look wrong may be corrected
    beliefs: Tensor | None = None  # the counted images' labels so corrected, if any were
