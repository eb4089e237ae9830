"""scikit-learn's scorer protocol for the scores of whole forecasts.

scikit-learn is optional, so the methods import it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from bardist._core.inputs import Values


@dataclass(repr=False)
class Scorer:
    """Minus a score of an estimator's forecasts, for `scoring=` in scikit-learn."""

    score_function: Callable[..., float]
    cap: float | None = None  # replaces the cap of the zero-inflated preset
    sample_weight_request: bool | str | None = True

    def __call__(
        self, estimator: Any, X: Any, y: Values, sample_weight: Values | None = None
    ) -> float:
        from bardist._interop.sklearn import predict_distribution

        forecast = predict_distribution(estimator, X, self.cap)
        return -self.score_function(y, forecast, sample_weight=sample_weight)

    def __repr__(self) -> str:
        return f"neg_{self.score_function.__name__}_scorer"

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Under metadata routing: take `sample_weight` (the default), ignore it, or alias it."""
        from sklearn import get_config

        if not get_config()["enable_metadata_routing"]:
            raise RuntimeError(
                "set_score_request needs metadata routing; call "
                "sklearn.set_config(enable_metadata_routing=True) first"
            )
        self._make_request(sample_weight)  # validates the alias
        self.sample_weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        """The `MetadataRequest` that tells scikit-learn's routers to pass `sample_weight`."""
        return self._make_request(self.sample_weight_request)

    def _make_request(self, alias: bool | str | None) -> Any:
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=alias)
        return request

    def _accept_sample_weight(self) -> bool:
        """Without metadata routing, scikit-learn calls this on each scorer of a dict."""
        return True
