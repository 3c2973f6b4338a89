import numpy as np
import torch
import torch.nn.functional as F

from fewdistill_core.images.remix import Remixes

REMIXES = Remixes.draw(300, names=["a", "b"], chances=np.ones(2), seed=0, flip=True, rotate=True)
ALL = np.arange(300)


def ramps(size):
    """Two smooth pictures that look the same at any size."""
    ramp = ((torch.arange(size) + 0.5) / size).expand(size, size)
    pictures = torch.stack([torch.stack([ramp, ramp.T, ramp * ramp.T]), torch.stack([1 - ramp.T, ramp, ramp])])
    return lambda positions: pictures[positions]


def test_a_remix_is_the_same_picture_at_any_size_and_in_any_batch():
    small, large = (REMIXES.images(ALL, ramps(size)) for size in (32, 96))
    assert (F.avg_pool2d(large, 3) - small).abs().mean((1, 2, 3)).max() < 0.02
    assert (small - small.roll(1, 0)).abs().mean() > 0.1
    torch.testing.assert_close(REMIXES.images(np.array([7, 2]), ramps(32)), small[[7, 2]])


def test_crops_pastes_and_blends_are_equally_common_and_the_first_image_leads():
    black_then_grey = Remixes(np.tile([0, 1], (300, 1)), REMIXES.draws, REMIXES.augmentation)
    pictures = torch.stack([torch.zeros(3, 32, 32), torch.full((3, 32, 32), 0.5)])
    found = black_then_grey.images(ALL, lambda positions: pictures[positions]).flatten(1)
    crops, blends = found.amax(1) == 0, found.amin(1) > 0
    assert all(75 < kind.sum() < 125 for kind in (crops, blends, ~crops & ~blends))
    assert found.mean(1).max() < 0.5 * 0.5 * 1.35  # half of the grey, brightened


def test_originals_are_used_by_their_chances_and_a_new_one_leaves_the_other_remixes_alone():
    before = Remixes.draw(3000, ["a", "b"], np.array([1, 3]), 0, True, True)
    after = Remixes.draw(2900, ["a", "b", "c"], np.array([1, 3, 1]), 0, True, True)
    assert abs(before.pairs.mean() - 0.75) < 0.02 and abs((after.pairs == 2).mean() - 0.2) < 0.02
    assert ((after.pairs == before.pairs[:2900]) | (after.pairs == 2)).all()
    assert torch.equal(after.draws, before.draws[:2900])
