import numpy as np
import pytest
import torch
from forecasts import BOTH_LAYOUTS, assert_matches_exact, get_exact_rows, make_edge_case_bars

from bardist import Bars, cat


def test_cat_preserves_each_row_distribution(device):
    for seed in range(25):
        members = [
            make_edge_case_bars(3 * seed + i, BOTH_LAYOUTS[(seed >> i) % 2], device)
            for i in range(3)
        ]
        joined = cat(members)
        for row, exact in enumerate(
            exact for member in members for exact in get_exact_rows(member)
        ):
            assert_matches_exact(joined[row], exact, 1e-12)
        first = members[0]
        at_borders = first.borders.expand(3, -1).T
        torch.testing.assert_close(joined[:3].log_prob(at_borders), first.log_prob(at_borders))
        for query in (lambda d: d.quantiles([0, 1]), Bars.entropy):
            torch.testing.assert_close(
                query(joined), torch.cat([query(member) for member in members])
            )


def test_cat_keeps_equal_borders_shared():
    logits, borders = torch.randn(5, 4).half(), torch.arange(5.0)
    d = Bars(logits, borders, temperature=0.9, log_weights=torch.randn(4))
    joined = cat(d[rows] for rows in (slice(2), slice(0), slice(2, None)))
    assert torch.equal(joined.logits, logits) and torch.equal(joined.mean, d.mean)
    other = Bars(logits.double(), np.arange(5))
    joined = cat([d, other])
    assert joined.borders.shape == (5,) and joined.logits.dtype == torch.float64
    torch.testing.assert_close(joined.mean.float(), torch.cat([d.mean, other.mean.float()]))


@pytest.mark.parametrize("dim", [0, 1, -1, -2])
def test_cat_dim_indexes_batch_shape(dim):
    members = [Bars(torch.randn(2, 2, count), torch.arange(count + 1.0)) for count in (3, 6)]
    expected = torch.cat([member.mean for member in members], dim)
    torch.testing.assert_close(cat(members, dim).mean, expected)


def test_cat_rejects_invalid_members():
    d = Bars(torch.zeros(2, 3, 1), [0, 1])
    with pytest.raises(ValueError, match="at least one"):
        cat([])
    with pytest.raises(TypeError, match="Bars, not Tensor"):
        cat([d, d.logits])
    with pytest.raises(ValueError, match=r"d\[None\]"):
        cat([d[0, 0]])
    with pytest.raises(ValueError, match=r"only in dimension 0, but are \(2, 3\) and \(2, 2\)"):
        cat([d, d[:, :2]])
    with pytest.raises(ValueError, match="only in dimension"):
        cat([d, d[0]])
    with pytest.raises(IndexError, match="dim 2"):
        cat([d], 2)
