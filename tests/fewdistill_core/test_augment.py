import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from fewdistill_core.images.augment import DRAWS_PER_IMAGE, Augmentation, centre_of

RAMPS = torch.linspace(0, 1, 32).expand(64, 3, 32, 32)
DRAWS = torch.rand(64, DRAWS_PER_IMAGE, generator=torch.Generator().manual_seed(0))


def rising(images):
    return (images[:, 0, 0, -1] > images[:, 0, 0, 0]).sum()


def test_flips_can_be_turned_off():
    assert rising(Augmentation(0.5, False, 0.1)(RAMPS, DRAWS)) == 64
    assert 16 < rising(Augmentation(0.5, True, 0.1)(RAMPS, DRAWS)) < 48


def test_with_everything_off_images_are_unchanged():
    assert torch.equal(Augmentation(1, False, 0)(RAMPS, DRAWS), RAMPS)


def test_crops_keep_the_least_share_asked_for():
    widths = Augmentation(0.5, False, 0)(RAMPS, DRAWS)[:, 0, 0].diff().sum(1)
    assert (0.5 * 3 / 4) ** 0.5 - 0.02 < widths.min() < 0.75


@pytest.mark.parametrize("count", [0, 2])  # a rank's share of a batch may be empty
def test_the_centre_is_enlarged_as_pillow_does_it(count):
    picture = torch.rand(32, 32, generator=torch.Generator().manual_seed(0))
    expected = Image.fromarray(picture.numpy()).crop((4, 4, 28, 28)).resize((32, 32), Image.Resampling.BILINEAR)
    found = centre_of(picture.expand(count, 3, 32, 32), 0.75)
    torch.testing.assert_close(found, to_tensor(expected).expand(count, 3, 32, 32))


@pytest.mark.parametrize(("flip", "forms"), [(False, 4), (True, 8)])
def test_rotation_gives_the_symmetries_of_a_square_equally_often(flip, forms):
    square = torch.arange(4.0).view(1, 1, 2, 2)
    draws = ((torch.arange(64) + 0.5) / 64)[:, None].expand(-1, DRAWS_PER_IMAGE)
    found, counts = Augmentation(1, flip, 0, True)(square.expand(64, 3, 2, 2), draws).unique(
        dim=0, return_counts=True
    )
    assert counts.tolist() == [64 // forms] * forms
    assert (found[:, :, 0, 0] + found[:, :, 1, 1] == 3).all()  # opposite corners stay opposite


def test_a_warp_moves_the_middle_and_keeps_a_small_mark_in_any_corner():
    warp = Augmentation(1, False, 0, warp=0.3)
    marked = torch.zeros(64, 3, 32, 32)
    marked[..., [0, 1, -2, -1], :2] = marked[..., [0, 1, -2, -1], -2:] = 1
    assert warp(marked, DRAWS)[..., ::31, ::31].min() > 0.99
    middles = warp(RAMPS, DRAWS)[:, 0, 16, 16]
    assert middles.max() - middles.min() > 0.15 and (warp(RAMPS, DRAWS).diff() > 0).all()
