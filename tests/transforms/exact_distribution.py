"""One row's distribution in 40-digit arithmetic, as a reference independent of bardist's code.

A distribution is a list of weighted parts: point masses, and intervals of a uniform or a normal.
Affine maps, clipping and truncation give another such list, so they involve no approximation.
"""

from typing import NamedTuple

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 40
INF = mp.inf
UPPER_QUARTILE = mp.sqrt(2) * mp.erfinv(mp.mpf(1) / 2)


class Part(NamedTuple):
    """Uniform on `[low, high]`, or normal there, on one side of `centre`, if it has a `sigma`."""

    low: object
    high: object
    centre: object = None
    sigma: object = None

    def measure(self, low, high):
        """Of an interval inside the part, up to a constant factor."""
        if self.sigma is None:
            return high - low
        near, far = sorted(abs(y - self.centre) / self.sigma for y in (low, high))
        return mp.ncdf(-near) - (mp.ncdf(-far) if far < 1e12 else 0)

    def within(self, low, high):
        """The fraction in `[low, high]`, and the part that it forms."""
        if self.low == self.high:
            return int(low <= self.low <= high), self
        low, high = max(low, self.low), min(high, self.high)
        if low >= high:
            return 0, self
        if (low, high) == self[:2]:
            return 1, self
        fraction = self.measure(low, high) / self.measure(self.low, self.high)
        return fraction, self._replace(low=low, high=high)

    def moments(self):
        if self.sigma is None:
            return (self.low + self.high) / 2, (self.high - self.low) ** 2 / 12
        with mp.workdps(100):  # a short interval cancels
            a, b = (max(min((y - self.centre) / self.sigma, 1e12), -1e12) for y in self[:2])
            mass = self.measure(self.low, self.high)
            mean = (mp.npdf(a) - mp.npdf(b)) / mass
            variance = 1 + (a * mp.npdf(a) - b * mp.npdf(b)) / mass - mean**2
        return self.centre + self.sigma * mean, self.sigma**2 * variance


class ExactDistribution:
    def __init__(self, weighted_parts):
        parts = [(weight, part) for weight, part in weighted_parts if weight > 0]
        total = mp.fsum(weight for weight, _ in parts)
        self.parts = [(weight / total, part) for weight, part in parts]

    @classmethod
    def from_bars(cls, d):
        """Read the attributes of a `Bars` with one row."""
        borders = [mp.mpf(y) for y in d.borders.tolist()]
        exponents = [mp.mpf(logit) / d.temperature for logit in d.logits.tolist()]
        if d.log_weights is not None:
            exponents = [e + w for e, w in zip(exponents, d.log_weights.tolist(), strict=True)]
        parts = [Part(*borders[k : k + 2]) for k in range(len(exponents))]
        lower, upper = d.tails if isinstance(d.tails, tuple) else (d.tails, d.tails)
        if lower and len(parts) > 1 and borders[0] < borders[1]:
            sigma = (borders[1] - borders[0]) / UPPER_QUARTILE
            parts[0] = Part(-INF, borders[1], borders[1], sigma)
        if upper and len(parts) > 1 and borders[-2] < borders[-1]:
            sigma = (borders[-1] - borders[-2]) / UPPER_QUARTILE
            parts[-1] = Part(borders[-2], INF, borders[-2], sigma)
        return cls(zip(map(mp.exp, exponents), parts, strict=True))

    def mass(self, low, high):
        """`P(low <= Y <= high)`."""
        low, high = mp.mpf(low), mp.mpf(high)
        return mp.fsum(weight * part.within(low, high)[0] for weight, part in self.parts)

    def cdf(self, points):
        return np.array([float(self.mass(-INF, y)) for y in points])

    def point_masses(self):
        positions = {part.low for _, part in self.parts if part.low == part.high}
        return {float(position): float(self.mass(position, position)) for position in positions}

    def mean_and_stddev(self):
        each = [(weight, *part.moments()) for weight, part in self.parts]
        mean = mp.fsum(weight * part_mean for weight, part_mean, _ in each)
        variance = mp.fsum(
            weight * (part_variance + (part_mean - mean) ** 2)
            for weight, part_mean, part_variance in each
        )
        return float(mean), float(mp.sqrt(variance))

    def mean_and_stddev_after(self, f):
        """Of `f(Y)` for a numpy function, by Gauss quadrature. The parts must not be normal."""
        nodes, node_weights = np.polynomial.legendre.leggauss(200)
        weights = np.array([float(weight) for weight, _ in self.parts])[:, None] * node_weights / 2
        low, high = np.array([part[:2] for _, part in self.parts], dtype=float).T[..., None]
        values = f(low + (high - low) * (nodes + 1) / 2)
        mean = (weights * values).sum()
        return mean, np.sqrt((weights * (values - mean) ** 2).sum())

    def affine(self, scale, shift=0):
        def move(y):  # to where a float64 puts it, since a point mass is compared there
            return mp.mpf(float(y) * scale + shift) if scale else mp.mpf(shift)

        def moved(part):
            low, high = sorted(map(move, part[:2]))
            if part.sigma is None or low == high:
                return Part(low, high)
            return Part(low, high, move(part.centre), part.sigma * abs(scale))

        return ExactDistribution((weight, moved(part)) for weight, part in self.parts)

    def _inside(self, low, high):
        for weight, part in self.parts:
            fraction, remainder = part.within(mp.mpf(low), mp.mpf(high))
            yield weight * fraction, remainder

    def truncate(self, low=-INF, high=INF):
        return ExactDistribution(self._inside(low, high))

    def clip(self, low=-INF, high=INF):
        low, high = mp.mpf(low), mp.mpf(high)
        inside = [(w, part) for w, part in self._inside(low, high) if low < part.high]
        inside = [(w, part) for w, part in inside if part.low < high]
        if low == high:
            return ExactDistribution([(1, Part(low, low))])
        ends = [(self.mass(-INF, low), Part(low, low)), (self.mass(high, INF), Part(high, high))]
        return ExactDistribution(inside + ends)

    def rounded_mass(self, integer):
        """`P(round(Y) = integer)`, with halves going to the even integer."""
        low, high = integer - 0.5, integer + 0.5
        on_ends = self.mass(low, low) + self.mass(high, high)
        return float(self.mass(low, high) - (on_ends if integer % 2 else 0))
