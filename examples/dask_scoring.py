"""Score a large table by partitions on a local Dask cluster, with one fitted estimator."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.distributed import Client

from bardist.tabpfn import TabPFNRegressor
from small_model import parse_model_path

FEATURES = ["a", "b", "c"]


def score_rows(rows: pd.DataFrame, model: TabPFNRegressor) -> pd.DataFrame:
    forecast = model.predict_distribution(rows[FEATURES]).numpy()
    columns = {"crps": forecast.crps(rows["y"]), "rank": forecast.cdf(rows["y"])}
    return pd.DataFrame(columns, index=rows.index)


def main() -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(20_000, 3)), columns=FEATURES)
    table["y"] = table["a"] + 0.3 * rng.normal(size=len(table))
    model = TabPFNRegressor(
        model_path=parse_model_path(__doc__), fit_mode="fit_with_cache", n_estimators=2
    )
    model.fit(table[FEATURES][:300], table["y"][:300])

    # TabPFN's estimators are not meant to be shared by threads, so each worker has one.
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        shared = client.scatter(model, broadcast=True, hash=False)
        partitions = dd.from_pandas(table[300:], npartitions=10)
        scores = partitions.map_partitions(
            score_rows, shared, meta={"crps": float, "rank": float}
        ).compute()

    print(f"Rows scored: {len(scores)}")
    print(f"Coverage of the 80% interval: {scores['rank'].between(0.1, 0.9).mean():.2f}")
    difference = (score_rows(table[-500:], model) - scores[-500:]).abs().to_numpy().max()
    print(f"Largest difference from one process: {difference:.1e}")


if __name__ == "__main__":
    main()
