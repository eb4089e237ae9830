"""Times the classifier's weighted path against upstream TabPFN's, with eight members."""

import functools
from collections.abc import Iterator

import numpy as np
import tabpfn
import torch
from sklearn.datasets import make_classification

import bardist.tabpfn
from timing import SMALL_MODEL, configure_device, make_parser, measure_interleaved, print_table

DOWNSAMPLE = {"SUBSAMPLE_SAMPLES": 300, "SAMPLE_SUBSAMPLING_METHOD": "majority_downsample"}


def measure_methods(device: torch.device) -> Iterator[list[object]]:
    X, y = make_classification(2000, 6, weights=[0.95], random_state=0)
    options = {"model_path": SMALL_MODEL, "device": device, "inference_config": DOWNSAMPLE}
    estimators = [
        library.TabPFNClassifier(**options).fit(X, y) for library in (bardist.tabpfn, tabpfn)
    ]

    def measure_row(
        method: str, rows: int, classes: int, *args: object, **keywords: object
    ) -> list[object]:
        calls = [functools.partial(getattr(each, method), *args, **keywords) for each in estimators]
        own, upstream = (seconds * 1e3 for seconds in measure_interleaved(calls, device))
        return [f"`{method}`", f"{rows:,}", classes, own, upstream, upstream / own]

    for rows in (1, 2000):
        yield measure_row("predict_proba", rows, 2, X[:rows])
    for rows, classes in ((1, 2), (2_000_000, 2), (1_000_000, 10), (100_000, 160)):
        logits, weights = torch.randn(8, rows, classes, device=device), np.linspace(0.5, 2, classes)
        yield measure_row(
            "logits_to_probabilities", rows, classes, logits, downsample_correction_weights=weights
        )


if __name__ == "__main__":
    table_rows = measure_methods(configure_device(make_parser(__doc__).parse_args()))
    print_table(["Method", "Rows", "Classes", "bardist, ms", "TabPFN, ms", "Speedup"], table_rows)
