"""Adaptive Gauss-Hermite quadrature: lme4's results, numerical integration, and the fallback from Laplace."""

import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, by_model, stored
from scipy import integrate, special, stats

import jaxsel
from jaxsel.fitting import planner
from jaxsel.fitting.problem import build_problem
from jaxsel.fitting.specification import Specification
from jaxsel.runtime.backend import kernel_call_counts
from jaxsel.solvers.laplace.marginal import MarginalLikelihood
from jaxsel.solvers.stragglers import StragglerDispatcher

DATA = pd.read_csv(REFERENCE / "extended.csv").assign(row=lambda table: table.index)
INFLATED_POISSON = {"family": "poisson", "zero_inflation": "~ 1"}
FORMULA = "y ~ a + b + (1 | g)"
GROUP_COUNT = 30
GROUP_SIZE = 4


@pytest.fixture(scope="module")
def small_groups():
    """Return inflated counts for which the Laplace approximation has no maximum in the models with `a`."""
    rng = np.random.default_rng(4)
    group = np.repeat(np.arange(GROUP_COUNT), GROUP_SIZE)
    data = pd.DataFrame(rng.normal(size=(len(group), 2)).round(3), columns=["a", "b"]).assign(g=group)
    counts = rng.poisson(np.exp(1.5 + 0.5 * data.a + rng.normal(size=GROUP_COUNT)[group]))
    return data.assign(y=counts * rng.binomial(1, 0.6, len(group)))


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    return tmp_path_factory.mktemp("quadrature") / "search.npz"


@pytest.fixture(scope="module")
def selection(small_groups, checkpoint_path):
    return jaxsel.dredge(FORMULA, small_groups, checkpoint=checkpoint_path, **INFLATED_POISSON)


@pytest.mark.parametrize("expected", stored("quadrature"), ids=lambda fit: f"{fit['formula']}, {fit['points']}")
def test_fit_equals_glmer_with_the_same_point_count(expected):
    model = jaxsel.fit(expected["formula"], DATA, family=expected["family"], quadrature_points=expected["points"])
    assert model.loglik == pytest.approx(expected["loglik"], abs=1e-5)
    assert_close(model.coefficients["estimate"], np.array(expected["estimate"]), 0, 1e-4)
    assert_close(model.coefficients["se"], np.array(expected["se"]), 1e-3)
    assert model.variance_components["sd"].iloc[0] == pytest.approx(expected["sd"], rel=1e-3)


def test_inflated_likelihood_equals_its_numerical_integral(small_groups):
    model = jaxsel.fit("y ~ a + (1 | g)", small_groups, quadrature_points=40, **INFLATED_POISSON)
    intercept, slope, inflation_logit = model.coefficients["estimate"]
    group_sd = model.variance_components["sd"].iloc[0]
    inflation = special.expit(inflation_logit)
    effect = np.linspace(-9, 9, 4001)[:, None]
    y = small_groups.y.to_numpy()
    mean = np.exp(intercept + slope * small_groups.a.to_numpy() + group_sd * effect)
    row_likelihoods = inflation * (y == 0) + (1 - inflation) * stats.poisson.pmf(y, mean)
    integrands = row_likelihoods.reshape(-1, GROUP_COUNT, GROUP_SIZE).prod(2) * stats.norm.pdf(effect)
    group_likelihoods = integrate.simpson(integrands, x=effect[:, 0], axis=0)
    assert model.loglik == pytest.approx(np.log(group_likelihoods).sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("clumped ~ a + (1 | g)", {"family": "negative_binomial", "zero_inflation": "~ z"}),
        ("fine ~ a + (0 + b | g)", {"family": "gamma", "link": "log"}),
        ("cover ~ a + (1 | g)", {"family": "beta"}),
        ("mass ~ a + (1 | g)", {"family": "tweedie"}),
    ],
)
@pytest.mark.parametrize("point_count", [3, 7])
def test_gradient_equals_central_differences_of_the_rule(formula, options, point_count):
    solver = build_problem(formula, DATA, Specification(**options, quadrature_points=point_count)).solver
    start = solver._shared_start
    point = start.point + 0.2
    step_size = 1e-5
    offsets = step_size * np.eye(len(point))
    points = np.vstack([point, point + offsets, point - offsets])
    modes = np.tile(start.modes, (len(points), 1))
    evaluation = solver.marginal.evaluate(points, modes, StragglerDispatcher(compiled=False))
    forward_loss, backward_loss = np.split(evaluation.loss[1:], 2)
    assert_close(evaluation.gradient[0], (forward_loss - backward_loss) / (2 * step_size), 1e-5, 1e-5)


def test_search_uses_quadrature_for_all_models_where_laplace_has_no_maximum(selection):
    assert set(selection.table.status) == {"ok"}
    assert_close(by_model(selection)[["a", ""]], np.array([-275.33, -309.65]), 0, 0.005)
    assert selection.importance()["a"] > 0.999
    assert "quadrature" in repr(selection)
    assert "no maximum" in repr(selection.best)


def test_fit_compare_lrt_and_step_fall_back_to_the_same_quadrature(small_groups, selection):
    expected = by_model(selection)
    model = jaxsel.fit("y ~ a + (1 | g)", small_groups, **INFLATED_POISSON)
    assert model.loglik == pytest.approx(expected["a"], abs=1e-5)
    null_model = jaxsel.fit("y ~ 1 + (1 | g)", small_groups, **INFLATED_POISSON)
    assert_close(by_model(jaxsel.compare([null_model, model])), expected[["", "a"]], 0, 1e-5)
    expected_statistic = 2 * (expected["a"] - expected[""])
    assert jaxsel.lrt(null_model, model, "LRT").statistic == pytest.approx(expected_statistic, abs=1e-4)
    assert jaxsel.step(FORMULA, small_groups, **INFLATED_POISSON).best.loglik == pytest.approx(expected["a"], abs=1e-5)


def test_checkpoint_records_the_fallback(small_groups, selection, checkpoint_path):
    stored_bytes = checkpoint_path.read_bytes()
    resumed = jaxsel.dredge(FORMULA, small_groups, checkpoint=checkpoint_path, **INFLATED_POISSON)
    assert_close(by_model(resumed), by_model(selection))
    with pytest.raises(jaxsel.JaxselError, match="quadrature_points"):
        jaxsel.dredge(FORMULA, small_groups, checkpoint=checkpoint_path, quadrature_points=1, **INFLATED_POISSON)
    assert checkpoint_path.read_bytes() == stored_bytes


def test_compiled_quadrature_equals_numpy(monkeypatch):
    formula = "count ~ a + b + f + (1 | g)"
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    expected = jaxsel.dredge(formula, DATA, quadrature_points=9, **INFLATED_POISSON)
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    counts_before = kernel_call_counts.copy()
    actual = jaxsel.dredge(formula, DATA, quadrature_points=9, **INFLATED_POISSON)
    assert "integrate_by_quadrature" in kernel_call_counts - counts_before
    assert_close(by_model(actual), by_model(expected), 0, 1e-6)


def test_importance_and_averages_raise_if_failed_models_may_have_material_weight(small_groups):
    with pytest.warns(jaxsel.JaxselWarning, match="2 of 4 models could not be fitted"):
        selection = jaxsel.dredge(FORMULA, small_groups, quadrature_points=1, **INFLATED_POISSON)
    assert "could not be fitted may hold" in repr(selection)
    for method in (selection.importance, selection.average, selection.subset(delta=2).average):
        with pytest.raises(jaxsel.JaxselError, match="could not be fitted may hold"):
            method()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("count ~ a", {"family": "poisson", "quadrature_points": 5}, "is for GLMMs"),
        ("fine ~ a + (1 | g)", {"quadrature_points": 5}, "is for GLMMs"),
        ("count ~ a + (a | g)", {"family": "poisson", "quadrature_points": 5}, r"one effect.* not \(a \| g\)"),
        ("count ~ (1 | g) + (1 | h)", {"family": "poisson", "quadrature_points": 5}, "one random term"),
        ("count ~ (1 | g)", {"family": "poisson", "quadrature_points": 0}, "from 1 to 100"),
    ],
)
def test_unsupported_quadrature_points_raise(formula, options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit(formula, DATA, **options)


@pytest.mark.parametrize(("seed", "should_fail"), [(0, False), (1, False), (3, True)])
def test_glmm_without_a_maximum_takes_a_bounded_number_of_evaluations(seed, should_fail, monkeypatch):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=120).round(3), "site": np.arange(120) // 20})
    data["brood"] = np.arange(120) // 4
    mean = np.exp(0.5 * data.x + rng.normal(0, 0.7, 6)[data.site] + rng.normal(0, 0.7, 30)[data.brood])
    data["y"] = rng.gamma(2, mean / 2)
    original_evaluate = MarginalLikelihood.evaluate
    evaluation_count = 0

    def count_evaluation(*arguments):
        nonlocal evaluation_count
        evaluation_count += 1
        return original_evaluate(*arguments)

    monkeypatch.setattr(MarginalLikelihood, "evaluate", count_evaluation)
    with warnings.catch_warnings(action="ignore", category=jaxsel.JaxselWarning):
        model = jaxsel.fit("y ~ x + (1 | site/brood)", data, family="gamma", link="identity")
    assert (model.status == "failed") == should_fail
    assert 0 < evaluation_count < 400
