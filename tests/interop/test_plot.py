import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

from bardist import Bars, independent_sum, metrics
from samples import make_random_bars, make_three_bucket_bars


def plot_on_new_axes(bars, **options):
    return bars.plot(Figure().subplots(), **options)


def test_plot_shows_the_tails_of_a_density(device):
    ax = plot_on_new_axes(make_three_bucket_bars(device=device))
    density, edges, _ = ax.patches[0].get_data()
    assert edges[0] < -4
    assert density[np.searchsorted(edges, 0.01)] == pytest.approx(0.25)
    assert (density * np.diff(edges)).sum() == pytest.approx(1, abs=0.01)


def test_plot_limits_x_to_the_central_mass():
    centres = np.linspace(-128, 128, 5000)
    bars = Bars(-((centres - 3) ** 2) / 2, np.linspace(-128, 128, 5001)).affine(1, 1.7e9)
    assert np.array(plot_on_new_axes(bars).get_xlim()) - 1.7e9 == pytest.approx([0, 6], abs=0.2)


@pytest.mark.parametrize(
    ("logits", "borders", "mass"), [([0, 0], [1, 1, 2], 0.5), ([0], [1, 1], 1)]
)
def test_plot_draws_point_masses_on_a_second_axis(logits, borders, mass):
    ax = plot_on_new_axes(Bars(logits, borders, tails=False))
    assert ax.figure.axes[1].lines[0].get_xydata().tolist() == [[1, mass]]
    density, edges, _ = ax.patches[0].get_data()
    assert (density * np.diff(edges)).sum() == pytest.approx(1 - mass)


def test_plot_draws_fan_chart_for_many_rows(device):
    bars = make_random_bars((4, 5), 30, device=device)
    bars.logits.requires_grad_()
    ax = plot_on_new_axes(bars)
    assert len(ax.collections) == 3
    np.testing.assert_allclose(
        ax.lines[0].get_ydata(), bars.median.detach().flatten().cpu(), atol=1e-6
    )


def test_plot_rejects_a_batch_without_valid_rows():
    for logits in (torch.zeros(0, 1), torch.full((2, 1), torch.nan)):
        with pytest.raises(ValueError, match="no row"):
            plot_on_new_axes(Bars(logits, [0, 1]))


def test_plot_supports_per_row_borders(device):
    ax = plot_on_new_axes(
        Bars(torch.zeros(2, 2, device=device), [[0, 0, 1], [2, 4, 4]], tails=False)
    )
    for patch, position, height in zip(ax.patches[::2], (0.5, 3), (0.5, 0.25), strict=True):
        density, edges, _ = patch.get_data()
        assert density[np.searchsorted(edges, position)] == pytest.approx(height)
    stems = [line.get_xydata().tolist() for line in ax.figure.axes[1].lines]
    assert stems == [[[0, 0.5]], [[4, 0.5]]]


def test_plot_draws_many_point_masses_as_a_density():
    total = independent_sum(Bars([0.0], [0, 1000], tails=False).round().expand((12,)))
    ax = plot_on_new_axes(total)
    density, edges, _ = ax.patches[0].get_data()
    assert (density * np.diff(edges)).sum() == pytest.approx(1, abs=0.01)
    assert density.max() == pytest.approx(total.log_prob(6000).exp().item(), rel=0.01)


def test_plot_marks_observed_values_within_the_limits():
    ax = plot_on_new_axes(make_three_bucket_bars(batch=(3,)), observed=[[30], [np.nan], [0]])
    assert [line.get_xdata()[0] for line in ax.lines] == [30, 0]
    assert ax.get_xlim()[1] > 30


DAYS = pd.date_range("2024-01-01", periods=3)[[2, 0, 1]]


@pytest.mark.parametrize(
    "x",
    [
        [3, 1, 2],
        torch.tensor([[3.0], [1.0], [2.0]], requires_grad=True),
        pd.Series([3, 1, 2], index=[1, 2, 0]),
        DAYS,
        pd.Series(DAYS.tz_localize("Asia/Tokyo")),
        DAYS.to_period("D"),
        pd.Series(DAYS.to_period("D")),
    ],
)
def test_plot_sorts_fan_chart_by_x(x, device):
    bars = make_three_bucket_bars(device=device).affine(1, [30, 10, 20])
    ax = plot_on_new_axes(bars, x=x, observed=pd.Series([33, 11, 22], index=[9, 8, 7], name="load"))
    median, observed = ax.lines
    assert (np.diff(median.get_xydata()[:, 0]) == 1).all()
    assert median.get_ydata() == pytest.approx([10, 20, 30])
    assert (observed.get_ydata().tolist(), ax.get_ylabel()) == ([11, 22, 33], "load")
    ax.figure.draw_without_rendering()


def test_plot_keeps_the_order_of_string_labels():
    ax = plot_on_new_axes(make_three_bucket_bars().affine(1, [1, 2]), x=["b", "a"])
    assert ax.lines[0].get_ydata() == pytest.approx([1, 2])


def test_plot_forwards_style_to_the_lines():
    style = {"c": "red", "lw": 3, "label": "mine"}
    fan, density = (
        plot_on_new_axes(make_three_bucket_bars(batch=(9,)), **style),
        plot_on_new_axes(make_three_bucket_bars(), **style),
    )
    for ax, artist in ((fan, fan.lines[0]), (density, density.patches[0])):
        assert artist.get_linewidth() == 3
        assert [text.get_text() for text in ax.get_legend().get_texts()] == ["mine"]
    assert tuple(fan.collections[0].get_facecolor()[0, :3]) == (1, 0, 0)
    assert density.patches[0].get_edgecolor() == (1, 0, 0, 1)


def test_plot_reuses_the_current_axes():
    figure = plt.figure()
    try:
        first, second = (Bars([0, 0], [low, low, low + 1], tails=False).plot() for low in (0, 10))
        assert first is second
        assert len(figure.axes) == 2
        assert first.get_xlim()[0] < 0 < 11 < first.get_xlim()[1]
    finally:
        plt.close(figure)


@pytest.mark.parametrize("name", ["x", "observed"])
def test_plot_rejects_a_wrong_length_before_drawing(name):
    ax = Figure().subplots()
    with pytest.raises(ValueError, match=f"{name} needs one value for each row"):
        make_three_bucket_bars(batch=(3,)).plot(ax, **{name: [1, 2]})
    assert not ax.has_data()


def get_calibration_curves(y, bars):
    left, right = metrics.plot_calibration(y, bars, Figure().subplots(1, 2))
    return left.patches[-1].get_data()[0], *right.lines[-1].get_data()


def test_plot_calibration_is_flat_for_a_calibrated_zero_inflated_forecast(device):
    logits = torch.tensor([0.74, 0.26], device=device).log().expand(20_000, 2)
    bars = Bars(logits, [0, 0, 1], tails=False)
    y, state = bars.sample(), torch.get_rng_state()
    heights, nominal, observed = get_calibration_curves(y, bars)
    np.testing.assert_allclose(heights, 1, atol=0.07)
    np.testing.assert_allclose(observed, nominal, atol=0.012)
    assert torch.equal(torch.get_rng_state(), state)


def test_plot_calibration_shows_overcoverage_of_a_wide_forecast():
    bars = Bars(torch.zeros(1000, 1), [-2, 2], tails=False)
    heights, nominal, observed = get_calibration_curves(np.linspace(-1, 1, 1000), bars)
    np.testing.assert_allclose(heights, [0, 0, 1, 2, 2, 2, 2, 1, 0, 0], atol=0.02)
    np.testing.assert_allclose(observed, np.minimum(2 * nominal, 1), atol=0.003)
    with pytest.raises(ValueError, match="axes must be two"):
        metrics.plot_calibration(np.zeros(1000), bars, Figure().subplots())
