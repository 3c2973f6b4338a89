import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import fewdistill
from datamodules import FolderDataModule
from fewdistill_core.errors import FewdistillError
from support.commands import TINY
from support.pictures import save, scene

RGB = {"photometric": "rgb"}


def hot(values, peak):
    values[3, 4] = peak
    return values


# From 8-bit values to what a file holds, and how it is written.
FORMS = {
    "a float just over one": (lambda v: hot(v[..., 0] / np.float32(255), 1.0001), {}),
    "not a number": (lambda v: hot(v[..., 0] / 255, np.nan), {}),
    "a narrow band": (lambda v: hot(30_000 + 2 * v[..., 0], 65535), {}),
    "below zero": (lambda v: v[..., 0].astype("i2") * 8 - 1000, {}),
    "white is zero": (lambda v: 65535 - 257 * v[..., 0], {"photometric": "miniswhite"}),
    "turned": (lambda v: np.rot90(257 * v[..., 0]), {"extratags": [(274, "H", 1, 6, True)]}),
    "colour of 12 bits": (lambda v: hot(16 * v, 60_000), RGB | {"compression": "lzw"}),
    "colour as floats": (lambda v: v / np.float32(255), RGB),
    "colour in planes": (lambda v: 257 * v.transpose(2, 0, 1), RGB | {"planarconfig": "separate"}),
    "colour in pages": (
        lambda v: v.astype("u1").transpose(2, 0, 1),
        {"imagej": True, "metadata": {"axes": "CYX"}},
    ),
}


def clean(number):
    return np.asarray(ImageOps.autocontrast(scene(number, (32, 32)))).astype("u2")


def written(root, form, options):
    for number in range(10):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(root / "ab"[number % 2] / f"{number}.tif", form(clean(number)), **options)
    return root


def load(root, **settings):
    (data := FolderDataModule(str(root), image_size=32, **settings)).load()
    return data


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_its_eight_bit_twin(tmp_path, name):
    data = load(written(tmp_path, *FORMS[name]))
    for image in data.store.images:
        expected = clean(int(image.entry.image.stem))[..., : 3 if "colour" in name else 1]
        assert np.abs(data.store.pixels[image.row] - expected.astype(int)).mean() < 1


@pytest.mark.parametrize(
    ("form", "options", "cause"),
    [
        (lambda v: np.stack([v[..., 0]] * 5), {}, "stack of 5 pages"),
        (
            lambda v: np.dstack([v, v]),
            {"photometric": "minisblack", "planarconfig": "contig"},
            "with 6 channels",
        ),
        (lambda v: v[..., 0].astype("c8"), {}, "of complex64 values"),
    ],
)
def test_a_tiff_that_is_no_one_picture_is_refused_by_name(tmp_path, form, options, cause):
    with pytest.raises(FewdistillError, match=rf"0\.tif: a .*{cause}"):
        load(written(tmp_path, form, options))


def test_fractions_among_counts_are_refused(tmp_path):
    tifffile.imwrite(
        written(tmp_path, lambda v: 200 * v[..., 0], {}) / "a" / "odd.tif", clean(99)[..., 0] / 300
    )
    with pytest.raises(FewdistillError, match=r"(?s)would be black.*odd\.tif"):
        load(tmp_path, test_share=0)


def test_the_range_comes_from_the_training_images_and_goes_with_the_student(cli, tmp_path):
    def frame(number, warmth):
        return Image.fromarray(40_000 + warmth + clean(number)[..., 0])

    for number in range(20):
        save(frame(number, 255 * (number % 2)), tmp_path / "data/train" / "ab"[number % 2] / f"{number}.png")
    save(Image.new("I;16", (32, 32)), tmp_path / "data/train/a/dropped frame.png")
    save(frame(20, 300), tmp_path / "data/test/b/warmer.png")
    cli("run", "--data", tmp_path / "data", "--out", tmp_path / "run", *TINY, "--image_size", 32)
    student = fewdistill.load_student(tmp_path / "run")
    assert student.manifest["preprocessing"]["value_range"] == [40_000, 40_510]
    assert np.abs(student.pixels(frame(30, 0)) - clean(30)[..., :1] / 2).max() <= 0.5
    assert load(tmp_path / "data", bit_depth=16).store.pixels.max() == 158
