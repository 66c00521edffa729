"""Models that cannot be fitted never distort an importance or an average. A patched solver simulates them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import jaxsel
from jaxsel.solvers.fits import Status
from jaxsel.solvers.newton.solver import NewtonSolver

FORMULA = "y ~ strong + weak + noise"
REASON = "could not be fitted may hold"
STRONG, WEAK, NOISE = 1, 2, 3  # design columns


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 3)), columns=["strong", "weak", "noise"])
    return table.assign(y=rng.poisson(np.exp(1 + 0.6 * table.strong + 0.05 * table.weak)))


@pytest.fixture
def fail_model(monkeypatch):
    """A function that makes the model with an intercept and exactly `slope_columns` fail."""
    original_fit = NewtonSolver.fit

    def install(*slope_columns):
        def fit_or_fail(solver, columns, compiled):
            for fits in original_fit(solver, columns, compiled):
                column_sets = [set(row) - {-1} for row in fits.estimates.columns.tolist()]
                is_failed = np.array([column_set == {0, *slope_columns} for column_set in column_sets])
                yield fits._replace(
                    status=np.where(is_failed, Status.FAILED, fits.status),
                    loglik=np.where(is_failed, np.nan, fits.loglik),
                )

        monkeypatch.setattr(NewtonSolver, "fit", fit_or_fail)

    return install


def dredge_with_failure(data, **options):
    with pytest.warns(jaxsel.JaxselWarning, match="could not be fitted"):
        return jaxsel.dredge(FORMULA, data, family="poisson", **options)


@pytest.mark.parametrize("options", [{}, {"keep": 1}, {"search": "sample", "mc_error": 0.02}])
def test_a_failed_model_that_a_supermodel_proves_negligible_is_ignored(data, fail_model, options):
    expected = jaxsel.dredge(FORMULA, data, family="poisson", **options).importance()
    fail_model(WEAK)
    absolute_tolerance = 0.03 if "search" in options else 1e-9
    assert_close(dredge_with_failure(data, **options).importance(), expected, 0, absolute_tolerance)


@pytest.mark.parametrize("options", [{}, {"keep": 1}, {"search": "bound"}, {"search": "sample", "mc_error": 0.02}])
@pytest.mark.parametrize("columns", [(STRONG,), (STRONG, WEAK, NOISE)])
def test_a_failed_model_that_could_matter_rules_out_importance_and_averages(data, fail_model, options, columns):
    fail_model(*columns)
    selection = dredge_with_failure(data, **options)
    for method in (selection.importance, selection.average):
        with pytest.raises(jaxsel.JaxselError, match=REASON):
            method()


def test_failures_are_found_again_from_a_checkpoint_or_an_executor(data, fail_model, tmp_path):
    fail_model(STRONG)
    for _ in range(2):
        with ThreadPoolExecutor(1) as executor:
            selection = dredge_with_failure(data, keep=1, checkpoint=tmp_path / "search.npz", executor=executor)
        with pytest.raises(jaxsel.JaxselError, match=REASON):
            selection.importance()


def test_a_report_and_an_export_give_the_table_without_importance(data, fail_model, tmp_path):
    fail_model(STRONG)
    selection = dredge_with_failure(data)
    selection.report(tmp_path / "report.html")
    selection.export(tmp_path / "tables.json")
    assert REASON in (tmp_path / "report.html").read_text("utf-8")
    assert "importance" not in (tmp_path / "tables.json").read_text("utf-8")


def test_a_comparison_bounds_a_failed_model_by_the_models_that_contain_it(data, fail_model):
    fail_model(STRONG)  # in a model of one term, that is its first column
    with pytest.warns(jaxsel.JaxselWarning, match="could not be fitted"):
        bounded = jaxsel.compare(["y ~ weak", "y ~ weak + noise", "y ~ strong + noise"], data, family="poisson")
    assert bounded.importance()["strong"] == pytest.approx(1)
    with pytest.warns(jaxsel.JaxselWarning, match="could not be fitted"):
        unbounded = jaxsel.compare(["y ~ strong", "y ~ weak + noise"], data, family="poisson")
    with pytest.raises(jaxsel.JaxselError, match=REASON):
        unbounded.average()


@pytest.mark.parametrize("average", [False, True])
def test_replicates_that_a_failed_model_could_decide_are_not_counted(data, fail_model, average):
    selection = jaxsel.dredge(FORMULA, data, family="poisson")
    fail_model(STRONG, WEAK, NOISE)
    with pytest.raises(jaxsel.JaxselError, match="replicates could be fitted"):
        selection.bootstrap(5, average=average)
