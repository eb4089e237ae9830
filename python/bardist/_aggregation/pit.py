"""The range of an outcome's probability integral transform, and its normal scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from bardist._core.quantities import evaluate
from bardist._core.rows import Rows
from bardist._transforms.affine import affine


class TailProbabilities(NamedTuple):
    """`P(Y < y)`, `P(Y <= y)`, `P(Y >= y)` and `P(Y > y)`, each accurate when it is small."""

    below: Tensor
    at_most: Tensor
    at_least: Tensor
    above: Tensor

    def check_not_nan(self, y: Tensor) -> None:
        """Raise if an outcome or a forecast was NaN."""
        if count := int(y.isnan().sum()):
            raise ValueError(f"y is NaN in {count} of {y.numel()} rows; drop those rows")
        if count := int(self.at_most.isnan().sum()):
            raise ValueError(
                f"{count} of the {y.numel()} held-out forecasts are NaN; drop those rows"
            )

    def compute_normal_scores(self, limit: float) -> tuple[Tensor, Tensor]:
        """The lowest and the highest score, within `limit`. They differ only at a point mass."""

        def compute_score(level: Tensor, complement: Tensor) -> Tensor:
            magnitude: Tensor = torch.special.ndtri(level.minimum(complement)).clamp(min=-limit)
            return torch.where(level < complement, magnitude, -magnitude)

        return compute_score(self.below, self.at_least), compute_score(self.at_most, self.above)


def compute_tail_probabilities(rows: Rows, y: Tensor) -> TailProbabilities:
    negated = affine(rows, -1.0, validate=False)
    return TailProbabilities(
        below=evaluate(negated, "sf", -y),
        at_most=evaluate(rows, "cdf", y),
        at_least=evaluate(negated, "cdf", -y),
        above=evaluate(rows, "sf", y),
    )
