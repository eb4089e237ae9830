"""The conversion of arguments, and the errors for invalid ones."""

import copy
import functools
import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from bardist import Bars, mix
from bardist._core.rows import get_rows
from bardist._ops import launch
from conftest import needs_cuda
from samples import METHODS, assert_same, make_random_bars, make_three_bucket_bars

pytestmark = pytest.mark.filterwarnings("error")


def make_read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


def make_record_field(values):
    records = np.zeros(np.shape(values), [("flag", "u1"), ("value", "f8")])
    records["value"] = values
    return records["value"]


def as_pandas(values, dtype=None):
    table = pd.Series if np.ndim(values) == 1 else pd.DataFrame
    return table(values, index=np.arange(len(values))[::-1], dtype=dtype)


FORMS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "read-only": make_read_only,
    "reversed": lambda values: np.flip(np.flip(values).copy()),
    "big-endian": lambda values: np.array(values, ">f8"),
    "long double": lambda values: np.array(values, np.longdouble),
    "object": lambda values: np.array(values, object),
    "masked": np.ma.array,
    "record field": make_record_field,
    "pandas": as_pandas,
    "nullable pandas": lambda values: as_pandas(values, "Float64"),
    "strided tensor": lambda values: torch.from_numpy(np.stack([values, values], -1))[..., 0],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_array_type_matches_a_tensor(form):
    inputs = [[0.1, 2, 0.3], [1, 0, -1]], [0.1, 1, 2, 4.0], [0.0, 1, 0.5], [0.2, 0.9]

    def compute_results(convert):
        logits, borders, log_weights, values = map(convert, inputs)
        d = Bars(logits, borders, log_weights=log_weights)
        return d.cdf(values), d.quantiles(values), d.rebin(borders).logits

    assert_same(
        compute_results(form),
        compute_results(lambda values: torch.tensor(values, dtype=torch.float64)),
    )


def test_points_and_borders_accept_any_real_dtype():
    d = make_three_bucket_bars()
    for points in (np.array([0, 1], np.uint16), torch.tensor([0, 1]), torch.tensor([0, 1]).half()):
        assert_same(d.cdf(points), d.cdf([0.0, 1.0]))
    assert_same(d.cdf(np.float32(0.5)), d.cdf(0.5))
    assert_same(Bars([0, 0], range(3)).mean, torch.tensor(1.0, dtype=torch.float64))
    assert d.cdf(pd.Series([1, None], dtype="Int64")).isnan().tolist() == [False, True]
    assert d.cdf(np.ma.array([1, 2], mask=[False, True])).isnan().tolist() == [False, True]


def test_single_column_table_is_read_as_a_vector():
    d, y = make_random_bars((3,), 9), [0.1, 0.5, 0.7]
    for method in (Bars.crps, Bars.cdf, Bars.icdf, Bars.quantiles, Bars.interval, Bars.rebin):
        actual, expected = method(d, pd.DataFrame({"y": y})), method(d, y)
        assert_same(*(getattr(x, "logits", x) for x in (actual, expected)))
    assert_same(d[pd.DataFrame({"keep": [True, False, True]})].mean, d.mean[::2])
    assert Bars(pd.DataFrame({"logit": y}), [0, 1]).batch_shape == (3,)
    assert d.cdf(np.array(y)[:, None]).shape == (3, 3)


MISSING_VALUES = {
    "nullable table": pd.DataFrame({"a": [0.5, None], "b": [1, 2]}).convert_dtypes(),
    "object table": pd.DataFrame({"a": [0.5, pd.NA], "b": [1, 2]}),
    "list with pd.NA": [[0.5, 1], [pd.NA, 2]],
    "list with None": [[0.5, 1], [None, 2]],
    "masked objects": np.ma.masked_equal(np.array([[0.5, 1], ["?", 2]], object), "?"),
    "list of masked arrays": [np.ma.array([0.5, 1]), np.ma.masked_equal([7, 2], 7)],
}


@pytest.mark.parametrize("values", MISSING_VALUES.values(), ids=MISSING_VALUES)
def test_missing_values_are_nan(values, device):
    d = make_three_bucket_bars(device=device)
    assert_same(d.cdf(values), d.cdf([[0.5, 1], [np.nan, 2]]))


DATES = np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]")
NON_NUMERIC_VALUES = {
    "masked dates": np.ma.array(DATES, mask=[False, True]),
    "object dates": np.array(list(DATES), object),
    "object durations": np.array([DATES[1] - DATES[0], 1.0], object),
    "dates with None": [DATES[0], None],
    "table of dates": pd.DataFrame({"date": DATES, "y": [1, 2]}),
    "dates with a time zone": pd.Series(DATES).dt.tz_localize("UTC"),
    "NaT": [1.0, pd.NaT],
    "strings": pd.Series(["1", "2"]),
}


@pytest.mark.parametrize("values", NON_NUMERIC_VALUES.values(), ids=NON_NUMERIC_VALUES)
def test_dates_and_strings_are_rejected(values):
    with pytest.raises(TypeError, match="points must be an array of real numbers: got"):
        make_three_bucket_bars().cdf(values)


@pytest.mark.parametrize(
    "index",
    [
        np.ma.array([0, 1], mask=[False, True]),
        np.ma.array([True, True], mask=[False, True]),
        np.ma.masked,
        pd.Series([True, None], dtype="boolean"),
        pd.Series([0, None], dtype="Int64"),
    ],
)
def test_index_with_missing_entries_is_rejected(index):
    d = make_random_bars((2,), 5)
    with pytest.raises(ValueError, match="masked or missing entries"):
        d[index]
    assert_same(d[np.ma.array([1, 0])].mean, d.mean.flip(0))
    assert_same(d[np.int64(1)].mean, d.mean[1])


LEVEL_METHODS = ["icdf", "isf", "quantiles", "expected_shortfall", "interval", "region", "to_frame"]


@pytest.mark.parametrize("name", [*LEVEL_METHODS, "pinball_loss"])
def test_level_outside_unit_interval_is_rejected(name, device):
    method = getattr(make_three_bucket_bars(device=device), name)
    method = functools.partial(method, 0.0) if name == "pinball_loss" else method
    for level in (90, -0.1, np.inf, np.float32(90), [0.5, 90], np.array([90]), pd.Series([1, 90])):
        with pytest.raises(ValueError, match="must lie between 0 and 1, got"):
            method(level)


def test_nan_level_and_tensor_level_outside_unit_interval_give_nan(device):
    d = make_three_bucket_bars(device=device)
    assert d.icdf([np.nan, 0, 1]).isnan().tolist() == [True, False, False]
    assert d.icdf(torch.tensor(95, device=device)).isnan()


@pytest.mark.parametrize("validate_args", [True, False])
def test_repeating_half_precision_borders_are_rejected(validate_args, device):
    logits, borders = torch.zeros(500, device=device), torch.linspace(-3, 3, 501, device=device)
    rounded = [borders.bfloat16(), (borders + 100).half(), (borders + 100).half().cpu().numpy()]
    for each in rounded:
        with pytest.raises(ValueError, match="float16 or bfloat16 must not repeat"):
            Bars(logits, each, validate_args=validate_args)
    assert Bars(logits, borders.half(), validate_args=validate_args).entropy().isfinite()


def test_cdf_accepts_an_integer_beyond_64_bits():
    assert make_three_bucket_bars().cdf(10**30) == 1


def test_logits_are_referenced_and_never_changed(device):
    d = make_random_bars((3,), 20, device=device, log_weights=torch.randn(20, device=device))
    before = copy.deepcopy(d)
    for method in METHODS.values():
        method(d)
    assert_same(get_rows(d).arguments(), get_rows(before).arguments())
    assert Bars(d.logits, d.borders).logits is d.logits
    array = make_read_only([[0.0, 1.0]])
    assert Bars(array, [0, 1, 2]).logits.data_ptr() == array.ctypes.data


@pytest.mark.parametrize("name", METHODS)
def test_strided_logits_match_contiguous_logits(name, device):
    d = make_random_bars((4, 6), 70, device=device)
    views = [d.logits.transpose(0, 1), d.logits[1:, ::2], d.logits[:1].expand(3, 6, 70)]
    views += [d.logits[0].T.contiguous().T, d.logits.repeat_interleave(2, -1)[0, 0, ::2]]
    for logits in [*views, d.logits[:0], d.logits[:, :0]]:
        actual = METHODS[name](Bars(logits, d.borders))
        assert actual.shape[: logits.ndim - 1] == logits.shape[:-1]
        assert_same(actual, METHODS[name](Bars(logits.contiguous(), d.borders)))


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        ((), (2, 3)),
        ((3,), (1,)),
        ((1,), (4,)),
        ((3, 1), (4,)),
        ((2, 3), (3,)),
        ((2, 3), (5, 1, 1)),
        ((2, 1, 3), (5, 2, 4, 1)),
        ((3,), (0, 3)),
    ],
)
def test_values_broadcast_against_the_batch_shape(batch, shape, device):
    d = make_random_bars(batch, 6, device=device)
    values = torch.rand(shape, device=device)
    full = torch.broadcast_shapes(batch, shape)
    for method in (Bars.cdf, Bars.icdf, Bars.interval):
        assert_same(method(d, values), method(d.expand(full), values.expand(full)))


def test_getitem_matches_indexing_the_results(device):
    d = make_random_bars((4, 3), 6, device=device, temperature=2, tails=False, log_weights=range(6))
    mask = np.array([True, False, True, False])
    for rows in (1, slice(1, 3), [3, 0], mask, (1, 2), (..., 0), None, (slice(None), [0, 2])):
        assert_same(d[rows].mean, d.mean[rows])
    assert_same(d[as_pandas(mask)].mean, d.mean[mask])
    order = np.arange(4)[::-1]
    for rows in (
        order,
        order.astype("u1"),
        order.astype(">i4"),
        make_read_only(order),
        pd.Index(order),
    ):
        assert_same(d[rows].mean, d.mean.flip(0))
    assert_same(d[mask[::-1], order[1:3]].mean, d.mean[[1, 3], [2, 1]])
    with pytest.raises(IndexError):
        d[0, 0, 0]


def test_affine_transforms_quantiles_and_variance(device):
    d = make_random_bars((3,), 9, device=device, log_weights=np.arange(9.0))
    torch.testing.assert_close(d.affine(-2, 1).icdf(0.2), 1 - 2 * d.isf(0.2).double())
    torch.testing.assert_close(d.affine(1, 1.7e9).variance.float(), d.variance)
    assert d.affine(0, 3).sample().tolist() == [3, 3, 3]


def test_bars_pickles_on_any_device(device):
    d = make_random_bars((3,), 9, temperature=2, log_weights=range(9))
    moved = pickle.loads(pickle.dumps(d.to(device)))
    assert moved.mean.device == device
    torch.testing.assert_close(moved.mean.cpu(), d.mean)


def test_from_output_reads_criterion_or_borders(device):
    d = make_three_bucket_bars(device=device, batch=(2,))
    criterion = SimpleNamespace(borders=d.borders.cpu())
    assert_same(Bars.from_output({"logits": d.logits, "criterion": criterion}).mean, d.mean)
    arrays = {"logits": d.logits.cpu().numpy(), "borders": d.borders.cpu().numpy()}
    assert Bars.from_output(arrays).icdf(0.125).tolist() == pytest.approx([-2, -2])


def test_from_output_takes_tails():
    d = make_three_bucket_bars()
    criterion = SimpleNamespace(borders=d.borders)
    own_criterion = SimpleNamespace(predictive_distribution=lambda logits: d)
    for grid in ({"borders": d.borders}, {"criterion": criterion}, {"criterion": own_criterion}):
        output = {"logits": d.logits, **grid}
        assert Bars.from_output(output).icdf([0, 1]).tolist() == [-np.inf, np.inf]
        assert Bars.from_output(output, tails=False).icdf([0, 1]).tolist() == [-2, 2]
        assert Bars.from_output(output, tails=(False, True)).icdf([0, 1]).tolist() == [-2, np.inf]


class TensorSubclass(torch.Tensor):
    pass


LOGITS, BORDERS = torch.zeros(2, 3), torch.arange(4.0)
VALID_BARS = Bars(LOGITS, BORDERS)
ERRORS = [
    (lambda: Bars(LOGITS, BORDERS[:3]), ValueError, r"3 buckets need borders of shape \(4,\)"),
    (lambda: Bars(LOGITS, BORDERS[0]), ValueError, "borders of shape"),
    (lambda: Bars(LOGITS, torch.zeros(2, 3)), ValueError, r"or \(..., 4\), not \(2, 3\)"),
    (lambda: Bars(LOGITS, torch.zeros(3, 4)), ValueError, "do not broadcast against logits"),
    (lambda: Bars(LOGITS, [[0, 1, 2, 3], [0, 2, 1, 3]]), ValueError, "sorted"),
    (lambda: Bars(LOGITS, BORDERS, tails=[True]), ValueError, "pair"),
    (lambda: Bars(LOGITS, BORDERS, tails="upper"), ValueError, "pair"),
    (lambda: VALID_BARS.rebin(torch.zeros(3, 4)), ValueError, "do not broadcast"),
    (lambda: VALID_BARS.rebin([[0, 1], [1, 0]]), ValueError, "sorted"),
    (lambda: Bars(LOGITS, [0, 2, 1, 3]), ValueError, "sorted"),
    (lambda: Bars(LOGITS, [0, 1, 2, np.inf]), ValueError, "finite"),
    (lambda: Bars(LOGITS, [0, np.nan, 2, 3]), ValueError, "finite"),
    (lambda: Bars(LOGITS, BORDERS.cfloat()), TypeError, "real"),
    (lambda: Bars(LOGITS, BORDERS.to("meta")), ValueError, "device"),
    (lambda: Bars(LOGITS.long(), BORDERS), TypeError, "logits must be float"),
    (lambda: Bars(LOGITS[0, 0], BORDERS), ValueError, "scalar"),
    (lambda: Bars(LOGITS[:, :0], [0]), ValueError, "between 1 and"),
    (lambda: Bars(torch.zeros(2**20 + 1), range(2)), ValueError, r"2\*\*20"),
    (lambda: Bars([[0, 1], [0]], BORDERS), TypeError, "logits must be an array"),
    (lambda: Bars(LOGITS, BORDERS, temperature=0), ValueError, "temperature"),
    (lambda: Bars(LOGITS, BORDERS, temperature=np.nan), ValueError, "temperature"),
    (lambda: Bars(LOGITS, BORDERS, temperature=BORDERS), ValueError, "one number"),
    (lambda: Bars(LOGITS, BORDERS, temperature=-1, validate_args=False), ValueError, "positive"),
    (lambda: Bars(LOGITS, BORDERS, log_weights=[0]), ValueError, "log_weights of shape"),
    (lambda: VALID_BARS.cdf([0, 1, 2]), ValueError, "do not broadcast"),
    (lambda: VALID_BARS.cdf("1"), TypeError, "points must be an array of real numbers"),
    (lambda: VALID_BARS.cdf(None), TypeError, "points must be an array of real numbers"),
    (lambda: VALID_BARS.cdf(pd.to_datetime(["2020"])), TypeError, "datetime"),
    (
        lambda: VALID_BARS.sample(generator=np.random.default_rng()),
        TypeError,
        r"torch.Generator\(\)",
    ),
    (lambda: VALID_BARS.pit(0, generator=np.random.RandomState()), TypeError, "manual_seed"),
    (lambda: VALID_BARS.quantiles([[0.5]]), ValueError, "one-dimensional"),
    (lambda: VALID_BARS.affine(np.inf), ValueError, "finite"),
    (lambda: VALID_BARS.affine(1e308), ValueError, "range of a float64"),
    (lambda: VALID_BARS.affine([1, -1e308]), ValueError, "range of a float64"),
    (lambda: VALID_BARS.affine(1e307, 1.7e308), ValueError, "range of a float64"),
    (lambda: Bars(LOGITS, BORDERS.flip(0).as_subclass(TensorSubclass)), ValueError, "sorted"),
    (lambda: Bars(LOGITS, torch.nn.Parameter(-BORDERS, False)), ValueError, "sorted"),
    (lambda: Bars(LOGITS, (1j * BORDERS).conj().imag), ValueError, "sorted"),
    (lambda: VALID_BARS.rebin([1, 0]), ValueError, "sorted"),
    (lambda: VALID_BARS.rebin([1]), ValueError, "new borders"),
    (lambda: mix([], BORDERS), ValueError, "at least one"),
    (lambda: mix([LOGITS], BORDERS), TypeError, "takes Bars"),
    (lambda: mix([VALID_BARS, VALID_BARS[0]], BORDERS), ValueError, "same batch shape"),
    (lambda: Bars.from_output({"mean": 0}), ValueError, "full"),
]


@pytest.mark.parametrize(("call", "error", "cause"), ERRORS, ids=[row[2] for row in ERRORS])
def test_errors_name_the_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_validate_args_skips_only_the_borders_values():
    assert Bars(LOGITS, [0, 2, 1, 3], validate_args=False).mean.shape == (2,)


@pytest.mark.parametrize("name", ["cdf", "mix", "rsample", "mean", "in points"])
def test_device_without_kernels_uses_the_cpu_kernel(name, device, monkeypatch):
    d = make_random_bars((3,), 9, device=device)
    d = Bars(d.logits, d.borders + torch.rand(3, 1, device=device))
    points = torch.randn(3, device=device)
    method = METHODS.get(name, lambda d: d.crps(points))

    def compute_values_and_gradients():
        with torch.no_grad():
            unrecorded = method(d)
        inputs = [x.requires_grad_() for x in (d.logits, points)]
        result = method(d)
        gradients = torch.autograd.grad(result.square().sum(), inputs, materialize_grads=True)
        return unrecorded, result, gradients

    def run_on_copies(request, outputs):
        assert request.logits.is_cpu
        assert request.logits.data_ptr() != d.logits.data_ptr()
        calls.append(run(request, outputs))

    expected, run, calls = compute_values_and_gradients(), launch._run, []
    monkeypatch.setattr(launch, "_has_kernels", lambda logits: False)
    monkeypatch.setattr(launch, "_run", run_on_copies)
    torch.testing.assert_close(compute_values_and_gradients(), expected)
    assert len(calls) >= 3


def test_gpu_without_kernels_warns_once(monkeypatch):
    monkeypatch.setattr(launch, "why_cuda_is_unusable", lambda device: "the driver is too old")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not launch._has_cuda_kernels(99)
        assert not launch._has_cuda_kernels(99)
    (warning,) = caught
    assert "the driver is too old. To get the GPU kernels" in str(warning.message)


@needs_cuda
def test_tensors_on_another_device_raise():
    with pytest.raises(ValueError, match="device"):
        make_three_bucket_bars(device="cuda").cdf(torch.zeros(2))
