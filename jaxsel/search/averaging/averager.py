"""The interface between an averaged result and the computation of its averages."""

from __future__ import annotations

from abc import ABC, abstractmethod

import pandas as pd

from jaxsel.fitting.averaging.options import AveragingOptions
from jaxsel.fitting.averaging.pooling import PooledEstimate
from jaxsel.fitting.prediction.tables import Prediction, PredictRequest
from jaxsel.fitting.problem import Problem


class Averager(ABC):
    """Computes averages over `model_count` weighted models. It refits them only when a quantity requires that."""

    model_count: int

    @property
    @abstractmethod
    def problems(self) -> list[Problem]:
        """The one problem of a search, or the problem of each listed model."""

    @property
    def has_common_link(self) -> bool:
        """Whether all models have one link, without which only their predicted means can be averaged."""
        return True

    @abstractmethod
    def average_coefficients(
        self, is_conditional: bool, options: AveragingOptions, standardize: str | None
    ) -> tuple[pd.Index, PooledEstimate]:
        """Return the names and averages of the coefficients, under `options` and `standardize`.

        If `is_conditional`, each average covers the models that have the coefficient. Otherwise an absent one is 0.
        """

    @abstractmethod
    def predict(self, options: AveragingOptions, request: PredictRequest) -> list[Prediction]:
        """Return the weighted components of the prediction for `request`, for `build_prediction_table` to pool."""
