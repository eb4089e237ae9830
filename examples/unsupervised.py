"""Synthetic data, imputation and outlier scores with tabpfn-extensions, on bardist's estimators."""

from small_model import parse_model_path  # first, as it turns telemetry off

# isort: split
import numpy as np
import torch
from tabpfn_extensions.unsupervised import TabPFNUnsupervisedModel

from bardist.tabpfn import TabPFNClassifier, TabPFNRegressor

options = {"model_path": parse_model_path(__doc__), "n_estimators": 2}
torch.manual_seed(0)
rng = np.random.default_rng(0)
size = rng.normal(size=200)
table = np.c_[size, 2 * size + 0.3 * rng.normal(size=200), size + rng.normal(size=200) > 0]

model = TabPFNUnsupervisedModel(TabPFNClassifier(**options), TabPFNRegressor(**options))
model.fit(table)

synthetic = model.generate_synthetic_data(300, n_permutations=2).numpy()
print(f"Correlation in the synthetic data: {np.corrcoef(synthetic.T)[0, 1]:.2f}")

with_gaps = table[:30].copy()
with_gaps[:, 1] = np.nan
imputed = model.impute(with_gaps, n_permutations=2).numpy()
print(f"Median error of the imputed values: {np.median(abs(imputed - table[:30])[:, 1]):.2f}")

suspects = table[:30].copy()
suspects[7, 1] += 6
log_density = model.outliers(suspects, n_permutations=2)
print(f"The least likely row: {log_density.argmin()}")
