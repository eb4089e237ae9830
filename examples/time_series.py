"""A 99-quantile forecast with tabpfn-time-series, on bardist's regressor."""

from small_model import parse_model_path  # first, as it turns telemetry off

# isort: split
import numpy as np
import pandas as pd
import tabpfn
from tabpfn_time_series import TabPFNTSPipeline, TimeSeriesPredictor
from tabpfn_time_series.worker.model_adapters.tabpfn_adapter import TabPFNModelAdapter

from bardist.tabpfn import TabPFNRegressor

config = {"model_path": parse_model_path(__doc__)}
hours = np.arange(24 * 14)
load = 10 + 3 * np.sin(2 * np.pi * hours / 24) + np.random.default_rng(0).normal(0, 0.3, len(hours))
history = pd.DataFrame(
    {"timestamp": pd.date_range("2024-01-01", periods=len(hours), freq="h"), "target": load}
)
levels = [level / 100 for level in range(1, 100)]

pipeline = TabPFNTSPipeline(tabpfn_model_config=config)
upstream = pipeline.predict_df(history, prediction_length=48, quantiles=levels)

# The adapter's constructor rejects subclasses, so the class is swapped afterwards.
adapter = TabPFNModelAdapter(tabpfn.TabPFNRegressor, config, tabpfn_output_selection="median")
adapter.model_class = TabPFNRegressor
pipeline.predictor = TimeSeriesPredictor(adapter)
forecast = pipeline.predict_df(history, prediction_length=48, quantiles=levels)

print(forecast[[0.05, 0.5, 0.95]].head())
print(f"Quantiles for each hour: {len(forecast.columns) - 1}")
difference = (forecast - upstream).abs().to_numpy().max() / load.std()
print(f"Largest difference from upstream, in standard deviations: {difference:.1e}")
