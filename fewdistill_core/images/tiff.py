"""The forms of TIFF that Pillow misreads or cannot open."""

from pathlib import Path

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from fewdistill_core.images.deep import DeepImage

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHAS = ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))


def read_tiff(path: Path, most_pixels: int) -> DeepImage | None:
    """None for the ordinary forms, which Pillow reads. Raises `ValueError` for what is no one picture."""
    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.series[0].keyframe
        if page.imagewidth * page.imagelength > most_pixels:
            raise ValueError(f"over the limit of {most_pixels:,} pixels; shrink it")
        layers = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS"}
        pages, channels = int(np.prod(list(layers.values()))), page.samplesperpixel
        are_colours = layers == {"C": 3} and channels == 1
        is_document = list(layers) == ["I"] and len(file.series) > 1  # pages of several sizes; the first counts
        if pages > 1 and not (are_colours or is_document):
            raise ValueError(f"a TIFF stack of {pages} pages; save one picture per file, as greyscale or RGB")
        has_alpha = page.extrasamples in _ALPHAS or (page.photometric == PHOTOMETRIC.RGB and channels == 4)
        bands = channels - has_alpha
        if page.extrasamples and bands not in (1, 3):
            raise ValueError(f"a TIFF with {channels} channels; save it as greyscale or RGB")
        kind = page.dtype.kind if page.dtype else "?"
        has_plain_bytes = page.bitspersample <= 8 and kind in "ub"
        if has_plain_bytes and not are_colours and not (page.photometric in _GREY and channels > 1):
            return None
        if page.photometric not in (*_GREY, PHOTOMETRIC.RGB) or kind not in "uif":
            form = getattr(page.photometric, "name", page.photometric)
            raise ValueError(f"a {form} TIFF of {page.dtype} values; save it as greyscale or RGB")
        values, axes = (series.asarray(), series.axes) if are_colours else (page.asarray(), page.axes)
        values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1])
        values = values.reshape(*values.shape[:2], -1)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            if kind != "u":
                raise ValueError(f"a white-is-zero TIFF of {page.dtype} values; save it with black at zero")
            values[..., :bands] = 2**page.bitspersample - 1 - values[..., :bands]
        orientation = int(page.tags.valueof("Orientation", 1))
        return DeepImage.of_channels(values, orientation, EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
