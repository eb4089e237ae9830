"""Intervals, draws and scores on scikit-learn's diabetes table, timed beside upstream TabPFN."""

import timeit

import numpy as np
import tabpfn
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from bardist.tabpfn import TabPFNRegressor
from small_model import parse_model_path

path = parse_model_path(__doc__)
X_train, X_test, y_train, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=0)
model = TabPFNRegressor(model_path=path).fit(X_train, y_train)
forecast = model.predict_distribution(X_test).numpy()

for coverage in (0.5, 0.8, 0.95):
    low, high = forecast.interval(coverage).T
    covered = np.mean((low <= y_test) & (y_test <= high))
    print(
        f"{coverage:.0%} intervals cover {covered:.0%}; the first is [{low[0]:.0f}, {high[0]:.0f}]"
    )
print("Five draws for the first row:", forecast[0].sample((5,)).round())
print(f"Mean CRPS: {forecast.crps(y_test).mean():.1f}")

levels = [level / 100 for level in range(1, 100)]


def time_quantiles(estimator: tabpfn.TabPFNRegressor) -> tuple[np.ndarray, float]:
    def predict() -> list[np.ndarray]:
        return estimator.predict(X_test, output_type="quantiles", quantiles=levels)

    return np.array(predict()), 1e3 * min(timeit.repeat(predict, number=1, repeat=3))


actual, milliseconds = time_quantiles(model)
upstream = tabpfn.TabPFNRegressor(model_path=path).fit(X_train, y_train)
reference, upstream_milliseconds = time_quantiles(upstream)
print(
    f"predict, 99 quantiles, network included: {milliseconds:.0f} ms; "
    f"upstream TabPFN {upstream_milliseconds:.0f} ms"
)
difference = np.abs(actual - reference).max() / y_train.std()
print(f"Largest difference, in standard deviations: {difference:.1e}")
