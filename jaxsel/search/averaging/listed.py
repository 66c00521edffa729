"""The average of listed models, each of which has its own problem."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxsel.errors import JaxselError
from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.averaging.pooling import PooledEstimate, pool_estimates
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.prediction.tables import Prediction, PredictRequest
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.single_model import predict_model
from jaxsel.search.averaging.averager import Averager
from jaxsel.search.listed.alignment import align_coefficients


class ListAverager(Averager):
    """Averages `models` by `log_weights`, which need not be normalised."""

    def __init__(self, models: list[FittedModel], log_weights: Float[np.ndarray, " models"]) -> None:
        self.model_count = len(models)
        self._models = models
        self._log_weights = log_weights
        self._link_names = sorted({model.problem.link.name for model in models})

    @property
    def problems(self) -> list[Problem]:
        return [model.problem for model in self._models]

    @property
    def has_common_link(self) -> bool:
        return len(self._link_names) == 1

    def average_coefficients(
        self, is_conditional: bool, options: AveragingOptions, standardize: str | None
    ) -> tuple[pd.Index, PooledEstimate]:
        self._require_common_link("their coefficients")
        aligned = align_coefficients(self._models, options, standardize)
        kind = "conditional" if is_conditional else "full"
        return pd.Index(aligned.names), pool_estimates(aligned.estimates, aligned.is_present, self._log_weights, kind)

    def predict(self, options: AveragingOptions, request: PredictRequest) -> list[Prediction]:
        if request.scale == "link":
            self._require_common_link("their linear predictors")
        predictions = [
            predict_model(model, options, request)._replace(log_weight=log_weight)
            for model, log_weight in zip(self._models, self._log_weights)
        ]
        if not all(prediction.index.equals(predictions[0].index) for prediction in predictions):
            raise JaxselError("These models hold their rows in different orders. Give `newdata`.")
        return predictions

    def _require_common_link(self, quantity: str) -> None:
        if not self.has_common_link:
            links = " and ".join(self._link_names)
            raise JaxselError(
                f"These models have the {links} links, so only their predicted means can be averaged, not {quantity}."
            )
