"""Writes the pickle beside this file. Run it with bardist 0.2.0 installed."""

import pickle
from pathlib import Path

import torch

from bardist import Bars, Conformal

torch.manual_seed(0)
borders = torch.linspace(-3, 3, 21)
held_out, forecast = (Bars(torch.randn(count, 20), borders, tails=False) for count in (60, 3))
# Three outcomes lie outside the support, so the sets at 0.97 are the whole line.
y = torch.cat([torch.rand(57) + 1, torch.full((3,), 5.0)])
conformal = Conformal(held_out, y)
saved = {
    "conformal": conformal,
    "forecast": forecast,
    "sets": {
        coverage: (
            conformal.interval(forecast, coverage),
            conformal.region(forecast, coverage).intervals,
        )
        for coverage in (0.5, 0.9, 0.97)
    },
    "calibrated": conformal.calibrate(forecast).probs,
}
(Path(__file__).parent / "conformal-0.2.0.pickle").write_bytes(pickle.dumps(saved))
