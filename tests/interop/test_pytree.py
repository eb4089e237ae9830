"""`Bars` as a pytree."""

import io

import pytest
import torch
from torch.utils import _pytree as pytree

from bardist import Bars
from bardist._core.rows import get_rows
from samples import assert_same, make_random_bars

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def make_bars(kind, row_count, device):
    options = {"weighted": {"temperature": 2, "log_weights": range(9), "tails": (True, False)}}
    d = make_random_bars((row_count,), 9, device=device, **options.get(kind, {}))
    return d + torch.rand(row_count, device=device) if kind == "per-row" else d


all_kinds = pytest.mark.parametrize("kind", ["shared", "per-row", "weighted"])


@all_kinds
def test_flatten_round_trip_keeps_every_field(kind, device):
    d = make_bars(kind, 4, device)
    leaves, spec = pytree.tree_flatten(d)
    restored = pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(spec)))
    assert_same(get_rows(restored).arguments(), get_rows(d).arguments())
    assert restored.batch_shape == (4,)


@all_kinds
def test_tree_map_applies_to_rows(kind, device):
    d, other = make_bars(kind, 4, device), 2 * make_bars(kind, 4, device)
    torch.testing.assert_close(pytree.tree_map(lambda leaf: leaf[[2, 0]], d).mean, d.mean[[2, 0]])
    joined = pytree.tree_map(lambda *leaves: torch.cat(leaves), d, other)
    expected = torch.cat([d.mean, other.mean])
    torch.testing.assert_close(joined.mean, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("placeholder", [0, None, "leaf", torch.zeros(())], ids=repr)
def test_unflatten_accepts_placeholders(placeholder):
    tree = pytree.tree_map(lambda _: placeholder, make_bars("weighted", 4, "cpu"))
    assert pytree.tree_leaves(tree) == [placeholder] * 3


@all_kinds
def test_vmap_takes_and_returns_bars(kind, device):
    d, y = make_bars(kind, 4, device), torch.randn(4, device=device)
    assert_same(torch.vmap(Bars.crps)(d, y), d.crps(y))
    assert_same(torch.vmap(Bars.cdf, (None, 0))(d, y), d.cdf(y[:, None]))
    assert_same(torch.vmap(lambda row, shift: row + shift)(d, y).median, (d + y).median)
    assert_same(torch.vmap(lambda row: row)(d).median, d.median)


class Shift(torch.nn.Module):
    def forward(self, d, y):
        return d + 1, d.crps(y)


@pytest.mark.parametrize("strict", [False, True])
@all_kinds
def test_export_takes_and_returns_bars(kind, strict, device):
    def make_inputs(row_count):
        return make_bars(kind, row_count, device), torch.randn(row_count, device=device)

    inputs, rows = make_inputs(4), {0: torch.export.Dim("rows")}
    shapes = [rows] * len(pytree.tree_leaves(inputs[0])), rows
    program = torch.export.export(Shift(), inputs, dynamic_shapes=shapes, strict=strict)
    if not strict:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    d, y = make_inputs(7)
    shifted, score = program.module()(d, y)
    expected = (d + 1).median, d.crps(y)
    torch.testing.assert_close((shifted.median, score), expected, rtol=1e-5, atol=1e-5)


def test_program_exported_with_shared_borders_takes_per_row_borders(device):
    d, y = make_bars("shared", 4, device).to(torch.float64), torch.randn(4, device=device)
    module = torch.export.export(Shift(), (d, y)).module()
    assert_same(module(d + y, y)[1], (d + y).crps(y))
