import pytest
import torch

from bardist import Bars
from bardist._bars import make_bars
from bardist._core.rows import get_rows
from bardist._transforms.subdivision import subdivide


@pytest.mark.parametrize("borders", [[0, 1], [0, 1, 3], [0, 0, 2, 2, 5], range(20)], ids=str)
@pytest.mark.parametrize("tails", [True, False, (False, True)], ids=str)
@pytest.mark.parametrize(("split_tails", "tolerance"), [(False, 1e-6), (True, 1e-3)])
def test_subdivide_preserves_distribution(borders, tails, split_tails, tolerance, device):
    d = Bars(torch.randn(3, len(borders) - 1, device=device), borders, tails, temperature=2)
    y = torch.arange(-8, 24, 0.125, device=device)[:, None]
    result = make_bars(subdivide(get_rows(d), split_tails))
    torch.testing.assert_close(result.cdf(y), d.cdf(y), atol=tolerance, rtol=0)
    assert torch.equal(result.interval(1).isinf(), d.interval(1).isinf())
    assert (result.borders.diff() >= 0).all()
