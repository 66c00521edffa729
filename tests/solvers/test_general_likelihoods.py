"""The Newton solver fits any number of linear predictors, and losses whose derivatives are constants."""

from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import Mock

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import assert_close, assert_kernel_runs, by_model
from scipy import stats

import jaxsel
from jaxsel.design.coding import Coding
from jaxsel.fitting import planner
from jaxsel.models.exponential import KnownDispersion
from jaxsel.models.gaussian import Gaussian
from jaxsel.models.links import LINKS
from jaxsel.runtime.jets import exp, log
from jaxsel.solvers.fits import Status
from jaxsel.solvers.likelihood import AuxiliarySpec, LossProperties, Outcome, PredictorSpec
from jaxsel.solvers.newton.solver import NewtonSolver

ROW_COUNT = 300
PREDICTOR_COUNT = 3
QUADRATIC_MULTIPLIERS = (1, 100, -50)


@dataclass(frozen=True)
class ThreePredictorModel:
    """The parts of a `RowModel` that the test likelihoods share."""

    mean_bounds = (-np.inf, np.inf)
    auxiliary = ()
    loss_properties = LossProperties(is_convex_in_mean=True)

    @property
    def predictors(self):
        return tuple(PredictorSpec(name, name, name, self.link) for name in ("mean", "second", "third"))

    def compute_loglik(self, loss, outcome):
        return -loss

    def compute_constant_predictors(self, outcome):
        return [0.0] * PREDICTOR_COUNT

    def get_start_shrinkage(self):
        return 0

    def estimate_loss_rounding(self, outcome):
        return 1e-10


class Multinomial(ThreePredictorModel):
    """Predictor k is the log-odds of class k + 1 against class 0."""

    link = LINKS["log"]

    def compute_row_loss(self, y, trials, predictors, auxiliary, zero_threshold=0):
        observed_predictor = sum(predictor * (y == index + 1) for index, predictor in enumerate(predictors))
        return log(1 + sum(map(exp, predictors))) - observed_predictor

    def compute_information(self, trials, predictors, auxiliary):
        probabilities = np.exp(predictors) / (1 + np.exp(predictors).sum(0))
        return list(probabilities * (1 - probabilities))


class Quadratic(ThreePredictorModel):
    """Each predictor estimates a multiple of the response, and one auxiliary parameter estimates its mean."""

    link = LINKS["identity"]
    auxiliary = (AuxiliarySpec("location", to_natural=lambda working, mean: working),)

    def compute_row_loss(self, y, trials, predictors, auxiliary, zero_threshold=0):
        residuals = [predictor - multiplier * y for predictor, multiplier in zip(predictors, QUADRATIC_MULTIPLIERS)]
        return sum(residual * residual for residual in residuals) * 0.5

    def compute_response_loss(self, y, auxiliary):
        return (auxiliary[0] - y) * (auxiliary[0] - y) * 0.5

    def get_frequencies(self, outcome):
        return outcome.weights

    def compute_information(self, trials, predictors, auxiliary):
        return [1.0] * PREDICTOR_COUNT


def fit_global_model(model, x, y, compiled):
    """Return the fit in which each predictor of `model` has an intercept and a slope in `x`, and its predictors."""
    intercepts = [0, 2, 4]
    coding = Mock(
        Coding,
        predictor_of_column=np.repeat(np.arange(PREDICTOR_COUNT), 2),
        intercept_columns=intercepts,
        global_column_count=6,
        get_columns=lambda terms, is_usable: np.array([intercepts]),
    )
    design = np.tile(sm.add_constant(x), PREDICTOR_COUNT)
    outcome = Outcome(y=y, weights=np.ones(ROW_COUNT), trials=np.ones(ROW_COUNT))
    solver = NewtonSolver(design, np.zeros(ROW_COUNT), outcome, model, coding)
    with assert_kernel_runs() if compiled else nullcontext():
        (fits,) = solver.fit(solver.global_columns[None], compiled)
    return fits, np.array(solver.scaling.compute_predictors(fits.estimates.coef[0], solver.rows.x))


@pytest.mark.parametrize("compiled", [False, True])
def test_three_predictors_reproduce_a_multinomial_regression(compiled):
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    y = (np.outer(x, [0, 1, -0.5, 0.3]) + rng.gumbel(size=(ROW_COUNT, 4))).argmax(1).astype(float)
    expected = sm.MNLogit(y, sm.add_constant(x)).fit(disp=0)

    fits, predictors = fit_global_model(Multinomial(), x, y, compiled)

    assert fits.status[0] == Status.OK
    assert fits.loglik[0] == pytest.approx(expected.llf, abs=1e-7)
    assert_close(predictors.T, sm.add_constant(x) @ expected.params, 0, 1e-5)
    variances = fits.estimates.covariance_scale[0] * fits.estimates.compute_unscaled_covariance()[0].diagonal()
    assert_close(np.sqrt(variances[1::2]) / x.std(), expected.bse[1], 1e-3)


def test_a_secondary_predictor_that_diverges_to_its_lower_limit_is_a_boundary():
    x = np.arange(ROW_COUNT) % 2.0
    y = np.random.default_rng(0).integers(np.where(x, 2, 4)).astype(float)  # classes 2 and 3 need x = 0
    fits, _ = fit_global_model(Multinomial(), x, y, compiled=False)
    assert fits.status[0] == Status.BOUNDARY
    assert np.linalg.matrix_rank(fits.estimates.null_projector[0], tol=1e-6) == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loss_with_constant_second_derivatives_gives_least_squares(compiled):
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    y = 5 + x + rng.normal(size=ROW_COUNT)

    fits, predictors = fit_global_model(Quadratic(), x, y, compiled)

    assert fits.status[0] == Status.OK
    assert_close(predictors, np.outer(QUADRATIC_MULTIPLIERS, np.polyval(np.polyfit(x, y, 1), x)), 1e-6)
    assert fits.dispersion[0] == pytest.approx(y.mean())


@pytest.mark.parametrize("method", ["plain", "damped", "compiled"])
def test_a_gaussian_loss_with_known_dispersion_has_the_normal_loglik(method, table, monkeypatch):
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1 if method == "compiled" else np.inf)
    if method == "damped":
        monkeypatch.setattr("jaxsel.solvers.newton.plain_newton.is_applicable", lambda likelihood: False)
    formula = "y ~ x0 + x1 + x2 + x3 + f"
    with assert_kernel_runs() if method == "compiled" else nullcontext():
        selection = jaxsel.dredge(formula, table, family=KnownDispersion(Gaussian, 2.0))
    least_squares = jaxsel.fit(formula, table)
    expected = stats.norm.logpdf(table.y, least_squares.predict()["estimate"], np.sqrt(2.0)).sum()
    assert by_model(selection)["f+x0+x1+x2+x3"] == pytest.approx(expected, abs=1e-7)
