import pytest
import torch
import torch.nn.functional as F

from fewdistill_core.errors import FewdistillError
from fewdistill_core.networks import MapShape
from fewdistill_core.sources.merging import ChannelWeights, Projection
from fewdistill_core.sources.standardise import Standardiser, measure


def test_channel_weights_follow_the_formula():
    torch.manual_seed(0)
    merge = ChannelWeights([[MapShape(4, 3, 3)]] * 3)
    maps = torch.randn(3, 16, 4, 3, 3) * 5 + 2  # (J, B, C, H, W)
    merge.scores[0].data.normal_()
    for teacher in range(3):
        measure(merge.standardisers_of(teacher), [[maps[teacher]]])
    variance, mean = torch.var_mean(maps, (1, 3, 4), correction=0, keepdim=True)
    standardised = (maps - mean) / (variance + 0.01 * variance.mean(2, keepdim=True)).sqrt()
    expected = torch.einsum("jc,jbchw->bchw", merge.scores[0].flatten(1).softmax(0), standardised)
    torch.testing.assert_close(merge([[m] for m in maps])[0], expected)


def test_the_image_loss_teaches_the_merger_which_teacher_kept_the_picture():
    torch.manual_seed(0)
    merge = ChannelWeights([[MapShape(3, 4, 4)]] * 2)
    optimizer = torch.optim.Adam(merge.parameters(), 0.1)
    for _ in range(60):
        colours = torch.randn(16, 3, 4, 4)
        images = F.interpolate(colours, 16) / 4 + 0.5
        optimizer.zero_grad()
        merge.losses(images, [[torch.randn_like(colours)], [colours]])["image_loss"].backward()
        optimizer.step()
    assert merge.scores[0].softmax(0)[1].min() > 0.9


def test_mixed_teachers_need_the_projection():
    shapes = [[MapShape(4, 2, 2)], [MapShape(7, 4, 4)]]
    with pytest.raises(FewdistillError, match="projection"):
        ChannelWeights(shapes)
    merge, maps = Projection(shapes), [[torch.randn(5, *own[0])] for own in shapes]
    assert merge(maps)[0].shape == (5, 4, 2, 2)
    sum(merge.losses(torch.rand(5, 3, 8, 8), maps).values()).backward()
    assert all(parameter.grad.any() for parameter in merge.parameters())


def test_statistics_do_not_depend_on_batching():
    maps = torch.randn(10, 4, 3, 3) + torch.arange(10.0).view(-1, 1, 1, 1)
    whole, parts = Standardiser(4), Standardiser(4)
    measure([whole], [[maps]])
    measure([parts], [[part] for part in maps.split(3)])
    torch.testing.assert_close(whole.state_dict(), parts.state_dict())
