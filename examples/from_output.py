"""Correct tails from any TabPFN release, and from the arrays that its cloud client returns.

Through 9.0.0, TabPFN's quantiles and draws treat the half-normal tails as uniform buckets.
This needs no model: it uses three buckets with probabilities 1/4, 1/2 and 1/4.
"""

from importlib.metadata import version

import numpy as np
import torch
from tabpfn.regressor import FullSupportBarDistribution

from bardist import Bars

borders, logits = np.array([-2.0, -1, 1, 2]), np.log([[0.25, 0.5, 0.25]])

local = {
    "criterion": FullSupportBarDistribution(torch.tensor(borders)),
    "logits": torch.tensor(logits),
}
upstream_quantile = local["criterion"].icdf(local["logits"], 0.125).item()
print(f"icdf(0.125) in tabpfn {version('tabpfn')}: {upstream_quantile:.3f}")
print(f"Through Bars.from_output: {Bars.from_output(local).icdf(0.125).item():.3f}")

cloud = Bars.from_output({"borders": borders, "logits": logits})
print(f"From the client's arrays: {cloud.icdf(0.125).item():.3f}")
outside = cloud.sample((100_000,)).abs() > 2
print(f"Fraction of draws outside the borders: {outside.double().mean():.3f}")
