import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from fewdistill_core.pooling import averaged_to

SIZES = st.tuples(st.integers(1, 14), st.integers(1, 14))


@given(SIZES, SIZES)
@example((8, 4), (2, 2))
def test_it_equals_adaptive_pooling_without_its_backward_pass(shape, size):
    maps = torch.randn(2, 3, *shape, dtype=torch.float64, requires_grad=True)
    found, expected = averaged_to(maps, size), F.adaptive_avg_pool2d(maps, size)
    torch.testing.assert_close(found, expected)
    with torch.profiler.profile() as profile:
        slope = torch.autograd.grad(found.square().sum(), maps)
    assert not any("adaptive" in event.name for event in profile.events())
    torch.testing.assert_close(slope, torch.autograd.grad(expected.square().sum(), maps))
