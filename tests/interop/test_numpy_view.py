"""`Bars.numpy()`."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import kl_divergence

import bardist
from bardist import Bars, NumpyBars
from samples import make_random_bars

pytestmark = pytest.mark.filterwarnings("error")

ARRAY_PROPERTIES = ["logits", "borders", "log_weights", "probs", "log_probs"]
ARRAY_PROPERTIES += ["mean", "variance", "stddev", "median", "mode"]
UNARY_QUANTITIES = ["quantiles", "icdf", "isf", "expected_shortfall", "interval", "pit", "crps"]
UNARY_QUANTITIES += ["log_prob", "cdf", "sf", "log_cdf", "log_sf"]
UNARY_QUANTITIES += ["expected_improvement", "log_expected_improvement"]
QUANTITY_ARGUMENTS = {
    **dict.fromkeys(UNARY_QUANTITIES, (0.3,)),
    **dict.fromkeys(["log_prob_between", "pinball_loss"], (0.3, 0.8)),
    **dict.fromkeys(["sample", "rsample", "entropy"], ()),
}
TRANSFORM_ARGUMENTS = {
    **dict.fromkeys(["affine", "clip", "truncate"], (-1, 2)),
    **dict.fromkeys(["round", "detach"], ()),
    "rebin": (range(-4, 5),),
    "transform": (torch.exp,),
    "coarsen": (4,),
    "reshape": (3, 1),
    "expand": ((2, 3),),
    "to": (torch.float64,),
    "__getitem__": ([2, 0],),
}


@pytest.fixture
def bars(device):
    d = make_random_bars((3,), 9, device=device, tails=False, log_weights=range(9))
    d.logits.requires_grad_()
    return d


def assert_is_array_of(actual, expected):
    assert type(actual) is np.ndarray
    np.testing.assert_array_equal(actual, expected.numpy(force=True), strict=True)


def test_view_has_every_public_member_of_bars():
    members = {name for name in vars(Bars) if not name.startswith(("_", "from_"))}
    assert members - set(dir(NumpyBars)) == {"arg_constraints", "has_rsample", "support"}


def test_view_methods_keep_signatures_and_docstrings():
    assert list(inspect.signature(NumpyBars.interval).parameters) == [
        "self",
        "coverage",
        "shortest",
    ]
    assert NumpyBars.interval.__doc__ == Bars.interval.__doc__


def test_view_returns_quantities_as_arrays(bars):
    view = bars.numpy()
    for name in ARRAY_PROPERTIES:
        assert_is_array_of(getattr(view, name), getattr(bars, name))
    for name, arguments in QUANTITY_ARGUMENTS.items():
        torch.manual_seed(0)
        actual = getattr(view, name)(*arguments)
        torch.manual_seed(0)
        assert_is_array_of(actual, getattr(bars, name)(*arguments))
    for pair in zip(view.moments(), bars.moments(), strict=True):
        assert_is_array_of(*pair)
    actual, expected = view.region(0.8), bars.region(0.8)
    assert_is_array_of(actual.size, expected.size)
    assert_is_array_of(actual.intervals, expected.intervals)
    assert_is_array_of(actual.contains(0.3), expected.contains(0.3))
    assert_is_array_of(view[0].mean, bars[0].mean)
    assert view.to(torch.bfloat16).logits.dtype == np.float32


def test_view_returns_new_distributions_as_views(bars):
    for name, arguments in TRANSFORM_ARGUMENTS.items():
        actual = getattr(bars.numpy(), name)(*arguments)
        assert_is_array_of(actual.mean, getattr(bars.detach(), name)(*arguments).mean)


def test_kl_divergence_of_views_is_an_array(bars):
    other = Bars(bars.logits / 2, bars.borders, tails=False)
    for p, q in ((bars.numpy(), other.numpy()), (bars.numpy(), other), (bars, other.numpy())):
        assert_is_array_of(kl_divergence(p, q), kl_divergence(bars, other))


def test_view_works_with_pandas(bars):
    view, y = bars.numpy(), pd.Series([1.0, 2, 3], index=list("abc"))
    assert (y - view.mean).index.tolist() == list("abc")
    assert view.to_frame().equals(bars.to_frame())
    assert pd.Series([view, view])[1] is view
    assert [row.batch_shape for row in view] == [()] * len(view)


def test_view_shares_the_logits_and_pickles(bars):
    view = bars.numpy()
    assert view.to_torch().logits.data_ptr() == bars.logits.data_ptr()
    assert not view.to_torch().logits.requires_grad
    assert_is_array_of(pickle.loads(pickle.dumps(view)).mean, bars.mean)


FUNCTIONS = {
    "cat": lambda d: bardist.cat([d, d]).mean,
    "stack": lambda d: bardist.stack([d, d]).mean,
    "mix": lambda d: bardist.mix([d, d + 1]).mean,
    "independent_sum": lambda d: bardist.independent_sum(d).mean,
    "metrics": lambda d: bardist.metrics.crps([0, 1, 2], d),
    "losses": lambda d: bardist.losses.crps([0, 1, 2], d),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions_accept_a_view(function, bars):
    torch.testing.assert_close(function(bars.numpy()), function(bars.detach()), rtol=0, atol=0)
