"""The smallest region of one row, by sorting and root finding. It shares no code with bardist."""

import math
from collections import defaultdict

import numpy as np
from scipy import optimize, special, stats


class ReferenceRow:
    def __init__(self, logits, borders, tails):
        masses, borders = special.softmax(np.asarray(logits, float)), np.asarray(borders, float)
        last = len(masses) - 1
        atoms, self.buckets, self.tails = defaultdict(float), [], []
        for k, (mass, low, high) in enumerate(zip(masses, borders, borders[1:], strict=False)):
            if mass == 0:
                continue
            scale = (high - low) / stats.halfnorm.median()
            if low == high:
                atoms[low] += mass
            elif last > 0 and k == 0 and tails[0]:
                self.tails.append((mass, high, -scale))
            elif last > 0 and k == last and tails[1]:
                self.tails.append((mass, low, scale))
            else:
                self.buckets.append((mass, low, high))
        # Levels are log densities less the tails' highest, near which they need all their digits.
        peaks = [
            math.log(2 * mass / abs(scale) / math.sqrt(2 * math.pi))
            for mass, _, scale in self.tails
        ]
        self.origin = max(peaks, default=0)
        self.peaks = [peak - self.origin for peak in peaks]
        # Both sorts are stable, so the leftmost of equals stays first.
        self.atoms = sorted(atoms.items(), key=lambda atom: -atom[1])
        self.buckets.sort(key=lambda bucket: -bucket[0] / (bucket[2] - bucket[1]))

    def find_region(self, coverage):
        """`[P, 2]`: the pieces from left to right."""
        pieces, remainder = [], coverage
        for position, mass in self.atoms:
            if remainder > 0:
                pieces.append((position, position))
                remainder -= mass
        if remainder <= 0:
            return _merge_pieces(pieces)
        for mass, low, high in self.buckets:
            level = math.log(mass / (high - low)) - self.origin
            fraction = (remainder - self._compute_tail_mass(level)) / mass
            if fraction <= 0:
                break
            if fraction < 1:
                pieces += self._find_tail_pieces(level)
                length = fraction * (high - low)
                from_right = _starts_on_the_right(pieces, low, high)
                part = (high - length, high) if from_right else (low, low + length)
                return _merge_pieces([*pieces, part])
            pieces.append((low, high))
            remainder -= mass
        root = optimize.brentq(
            lambda x: self._compute_tail_mass(-x * x) - remainder, 0, 30, xtol=1e-20
        )
        level = -root * root
        return _merge_pieces(pieces + self._find_tail_pieces(level))

    def _compute_depths(self, level):
        """How many standard deviations into each tail the log density stays above a level."""
        return [math.sqrt(2 * max(peak - level, 0)) for peak in self.peaks]

    def _compute_tail_mass(self, level):
        tails = zip(self.tails, self._compute_depths(level), strict=True)
        return sum(mass * math.erf(depth / math.sqrt(2)) for (mass, _, _), depth in tails)

    def _find_tail_pieces(self, level):
        tails = zip(self.tails, self._compute_depths(level), strict=True)
        return [
            tuple(sorted([origin, origin + scale * depth]))
            for (_, origin, scale), depth in tails
            if depth > 0
        ]


def _starts_on_the_right(pieces, low, high):
    return any(piece[0] == high for piece in pieces) and all(piece[1] != low for piece in pieces)


def _merge_pieces(pieces):
    merged = []
    for low, high in sorted(pieces):
        if merged and low <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return np.array(merged).reshape(-1, 2)
