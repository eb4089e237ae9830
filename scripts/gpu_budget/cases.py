"""The calls that are counted, and their budgets."""

from typing import NamedTuple

BUCKETS = 5000


class Budget(NamedTuple):
    instructions: int  # a bucket
    barriers: int  # a row
    shared_kb: int  # a block


class Case(NamedTuple):
    name: str
    quantity: str
    budget: Budget | None = None
    columns: int = 1  # results a row
    backward: bool = False
    dtype: str = "float32"
    log_weights: bool = False
    has_per_row_borders: bool = False
    borders_dtype: str = "float32"


_BUDGETED = [
    Case("quantiles, 9 levels", "icdf", Budget(22, 6, 27), 9),
    Case("draws, 9", "draws", Budget(22, 6, 27), 9),
    Case("cdf", "cdf", Budget(22, 6, 27)),
    Case("log density", "log_prob", Budget(18, 4, 27)),
    Case("mean and variance", "moments", Budget(30, 6, 27), 2),
    Case("expected improvement", "excess_above", Budget(35, 8, 36)),
    Case("shortfall", "shortfall_below", Budget(35, 8, 36)),
    Case("entropy", "entropy", Budget(35, 8, 36)),
    Case("crps", "crps", Budget(45, 10, 40)),
    Case("rebin", "rebin", Budget(45, 6, 27), BUCKETS),
    Case("backward log density", "log_prob", Budget(35, 6, 27), backward=True),
    Case("backward quantiles, 1 level", "icdf", Budget(55, 16, 56), backward=True),
    Case("backward quantiles, 99 levels", "icdf", Budget(55, 16, 56), 99, backward=True),
    Case("backward crps", "crps", Budget(90, 16, 64), backward=True),
]


# With per-row borders, these make their tables again for each row. They have their own
# budgets. The other cases keep theirs.
_PER_ROW_BUDGETS = {
    "mean and variance": Budget(46, 7, 27),
    "expected improvement": Budget(63, 13, 36),
    "shortfall": Budget(61, 12, 36),
    "entropy": Budget(78, 6, 36),
    "crps": Budget(76, 15, 40),
    "rebin": Budget(590, 12, 27),
    "backward crps": Budget(133, 16, 64),
}


def _make_per_row(case: Case) -> Case:
    budget = _PER_ROW_BUDGETS.get(case.name, case.budget)
    return _make_variant(case, "per-row borders")._replace(budget=budget, has_per_row_borders=True)


def _make_variant(case: Case, suffix: str) -> Case:
    return case._replace(name=f"{case.name}, {suffix}", budget=None)


# Those without a budget still have to keep the rules.
CASES = [
    *_BUDGETED,
    *map(_make_per_row, _BUDGETED),
    Case("quantiles, 99 levels", "icdf", columns=99),
    Case("draws, 100", "draws", columns=100),
    *(_make_variant(case, "float16")._replace(dtype="float16") for case in _BUDGETED),
    *(_make_variant(case, "bfloat16")._replace(dtype="bfloat16") for case in _BUDGETED),
    *(_make_variant(case, "log-weights")._replace(log_weights=True) for case in _BUDGETED),
    *(
        _make_variant(case, "float64 borders")._replace(borders_dtype="float64")
        for case in _BUDGETED
    ),
]
