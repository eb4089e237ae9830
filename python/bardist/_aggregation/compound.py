"""Approximates a sum of zero-inflated rows by a compound binomial distribution."""

from typing import NamedTuple

import torch
from torch import Tensor

from bardist._aggregation.chunks import ReduceChunks, get_chunk_rows
from bardist._aggregation.histogram import compute_log_masses
from bardist._aggregation.lattice import Lattice, Spectrum, pool_masses
from bardist._aggregation.summands import Summands
from bardist._core.quantities import probs
from bardist._core.rows import Rows

# Below this many expected claims, a second one is negligible, and 1 plus the first would round.
MAX_SINGLE_CLAIM_COUNT = 1e-7


class CompoundBinomial:
    """The sum of the rows in `is_rare`, whose atoms must be their centres on the lattice.

    A claim is an outcome away from the atom. The sum is taken as a binomial number of claims from
    one pooled distribution. That is exact for no claim and for one, and for any number if the rows
    are identical.
    """

    def __init__(self, summands: Summands, is_rare: Tensor) -> None:
        probabilities = summands.complements * is_rare
        odds = probabilities / (1 - probabilities)
        self.log_no_claim = (-probabilities).log1p().sum(1, keepdim=True)
        self.odds = odds.sum(1, keepdim=True)
        self.trials = (1 / (odds / self.odds).detach().square().sum(1, keepdim=True)).round()
        self.rows, self.index, self.is_rare = summands.rows, summands.row_index, is_rare
        self.weights = is_rare / (1 - probabilities)
        self.is_merged = self.rows.shares_borders and not summands.atom_positions.any()
        if self.is_merged:  # then one row for each total is enough
            masses = _sum_probabilities(self.rows, self.index, self.weights)
            self.rows = Rows(
                compute_log_masses(masses), self.rows.borders, None, 1.0, self.rows.tails
            )
            self.index = torch.arange(len(masses), device=masses.device)[:, None]
            self.weights = masses.sum(1, keepdim=True)

    def compute_single_claim(self, lattice: Lattice) -> Tensor:
        """`[G, length]`: the odds of exactly one claim against none, with the centre first."""
        if self.is_merged:
            lower, upper = (lattice.cuts * self.is_rare[..., None]).unbind(-1)
            cuts = torch.stack([lower.amin(1), upper.amax(1)], -1)[:, None]
            lattice = lattice._replace(centres=torch.zeros_like(self.odds), cuts=cuts)
        masses = pool_masses(self.rows, self.index, self.weights, lattice)
        return torch.cat([masses[:, :1] + self.odds, masses[:, 1:]], 1)

    def compute_spectrum(self, lattice: Lattice) -> Spectrum:
        claim = torch.fft.rfft(self.compute_single_claim(lattice))
        values = (self.log_no_claim + self.trials * (claim / self.trials).log1p()).exp()
        return Spectrum(values, torch.zeros_like(lattice.first), torch.zeros_like(lattice.step))


class _Columns(NamedTuple):
    indices: tuple[Tensor, Tensor]  # into the rows, and into the flattened weights


def _sum_probabilities(rows: Rows, index: Tensor, weights: Tensor) -> Tensor:
    """`[G, K]`: the weighted sums of the probabilities of `rows[index]`, in float64."""

    def compute_term(_: _Columns, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        masses = probs(rows._replace(logits=logits))
        with torch.autocast(masses.device.type, enabled=False):
            return (weights.to(masses)[:, None] @ masses)[:, 0].double(), weights.new_zeros(())

    size = max(1, get_chunk_rows(rows) // len(index))
    entries = torch.arange(index.numel(), device=index.device).reshape(index.shape)
    chunks = [
        _Columns(pair) for pair in zip(index.split(size, 1), entries.split(size, 1), strict=True)
    ]
    masses: Tensor = ReduceChunks.apply(
        compute_term, chunks, False, rows.logits, weights.flatten()
    )[0]
    return masses
