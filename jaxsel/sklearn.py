"""Model selection and averaging as scikit-learn estimators. It needs the `sklearn` extra."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from jaxsel.api.dredge import dredge
from jaxsel.data.tables import is_other_library_table, to_data_frame
from jaxsel.design.formula.syntax import Name, format_node
from jaxsel.errors import JaxselError, format_list


class _DredgeEstimator(BaseEstimator):
    """This base class holds the parameters and the search that the regressor and the classifier share."""

    def __init__(
        self,
        formula: str | None = None,
        *,
        family: str | None = None,
        link: str | None = None,
        criterion: Any = "AICc",
        average: bool | str = True,
        max_terms: int | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.formula = formula
        self.family = family
        self.link = link
        self.criterion = criterion
        self.average = average
        self.max_terms = max_terms
        self.options = options

    def _validate_features(self, X: Any, is_fitting: bool) -> pd.DataFrame:
        """Return `X` as a DataFrame with the fitted feature names. Text columns are kept, as factors."""
        if is_other_library_table(X):
            X = to_data_frame(X)
        if isinstance(X, pd.DataFrame) and len(X.select_dtypes(["number", "bool"]).columns) < X.shape[1]:
            validate_data(self, X, reset=is_fitting, skip_check_array=True)
            if X.isna().any(axis=None):
                raise JaxselError(f"X has missing values in {format_list([*map(str, X.columns[X.isna().any()])])}.")
        else:
            X = validate_data(self, X, reset=is_fitting, dtype=float, ensure_min_samples=2 if is_fitting else 1)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)])
        return pd.DataFrame(X).set_axis(list(names), axis=1).reset_index(drop=True)

    def _run_search(self, table: pd.DataFrame, y: np.ndarray | pd.Categorical, family: str) -> Self:
        """Search the submodels of `y` on `table`, with `family` unless the estimator specifies one."""
        check_consistent_length(table, y)
        response = "y"
        while response in table:
            response += "_"
        terms = self.formula or " + ".join(format_node(Name(name)) for name in table)
        options = {"link": self.link, "criterion": self.criterion, "max_terms": self.max_terms, **(self.options or {})}
        formula = f"{response} ~ {terms.strip().removeprefix('~')}"
        self.selection_ = dredge(formula, table.assign(**{response: y}), family=self.family or family, **options)
        weighting = self.average if isinstance(self.average, str) else "criterion"
        self.model_ = self.selection_.average(weighting) if self.average else self.selection_.best
        return self

    def _predict_mean(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        mean = self.model_.predict(self._validate_features(X, is_fitting=False))["estimate"].to_numpy(copy=True)
        if np.isnan(mean).any():
            raise JaxselError(
                f"The training data do not determine the prediction for row {np.isnan(mean).argmax() + 1} of X, as "
                "columns are redundant or classes are separated. Use fewer columns, or a lower `max_terms`."
            )
        return mean


class DredgeRegressor(RegressorMixin, _DredgeEstimator):
    """Fit every submodel, and predict with their average or with the best one.

    Args:
        formula: The global model's right side, such as `"a * b + log(c)"`; by default every column. An array's
            columns are `x0`, `x1` and so on.
        average: True for the criterion's weights, a weighting such as `"stacking"`, or False for the best model.
        options: Additional keywords for `dredge`. The remaining parameters are passed to it unchanged.

    Attributes:
        selection_: The `Selection`.
        model_: The `Average` or `Model` that predicts.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit every submodel of `y` on `X`."""
        y = validate_data(self, y=y, y_numeric=True)
        return self._run_search(self._validate_features(X, is_fitting=True), y.astype(float), "gaussian")

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted mean for each row of `X`."""
        return self._predict_mean(X)


class DredgeClassifier(ClassifierMixin, _DredgeEstimator):
    """Classify two classes with binomial models. The parameters are those of `DredgeRegressor`."""

    def fit(self, X: Any, y: Any) -> Self:
        """Fit every submodel of `y` on `X`."""
        y = column_or_1d(validate_data(self, y=y))
        table = self._validate_features(X, is_fitting=True)
        check_classification_targets(y)
        target_type = type_of_target(y)
        if target_type != "binary":
            raise JaxselError(f"Only binary classification is supported. The type of the target is {target_type}.")
        self.classes_, class_codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise JaxselError("The target has only one class.")
        is_text = self.classes_.dtype.kind in "OU"  # the printouts then name the success level
        response = pd.Categorical.from_codes(class_codes, self.classes_) if is_text else class_codes
        return self._run_search(table, response, "binomial")

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class for each row of `X`."""
        success_probability = self._predict_mean(X)
        return np.c_[1 - success_probability, success_probability]

    def predict(self, X: Any) -> np.ndarray:
        """Return the more probable class for each row of `X`."""
        success_probability = self._predict_mean(X)
        return self.classes_[(success_probability > 0.5).astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
