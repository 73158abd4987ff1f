import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from unhaze.models.windows import compute_local_max, compute_local_mean


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 3, 5, 9]))
def test_windows_equal_torchs_pooling(height, width, size):
    planes = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(height * width))
    mean = F.avg_pool2d(planes, size, 1, size // 2, count_include_pad=False)
    torch.testing.assert_close(compute_local_mean(planes, size), mean)
    assert torch.equal(compute_local_max(planes, size), F.max_pool2d(planes, size, 1, size // 2))
