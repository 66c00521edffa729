"""The exhaustive search of linear models equals brute force, and is invariant to irrelevant changes."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, by_model, total

import jaxsel
from jaxsel.runtime.backend import kernel_call_counts
from jaxsel.search.exhaustive import plan

TERMS = [*(f"x{index}" for index in range(7)), "f", "g"]
FORMULA = "y ~ " + " + ".join(TERMS)


def fit_all_subsets(table, terms):
    """Yield the terms, BIC, coefficients and variances of each subset of `terms`, by weighted least squares."""
    term_columns = {term: pd.get_dummies(table[[term]], prefix_sep="", drop_first=True).astype(float) for term in terms}
    intercept = pd.Series(1.0, table.index, name="(Intercept)")
    root_weights = np.sqrt(table["w"].to_numpy())
    row_count = len(table)
    for size in range(len(terms) + 1):
        for model in itertools.combinations(terms, size):
            x = pd.concat([intercept, *(term_columns[term] for term in model)], axis=1)
            pseudoinverse = np.linalg.pinv(x.to_numpy() * root_weights[:, None])
            coef = pseudoinverse @ (table["y"] * root_weights)
            rss = (((table["y"] - x @ coef) * root_weights) ** 2).sum()
            deviance = row_count * (np.log(2 * np.pi * rss / row_count) + 1) - 2 * np.log(root_weights).sum()
            bic = deviance + np.log(row_count) * (x.shape[1] + 1)
            variance = (pseudoinverse**2).sum(1) * rss / (row_count - x.shape[1])
            yield model, bic, pd.Series(coef, x.columns), pd.Series(variance, x.columns)


def assert_conditional_average_equals_fixed_search(selection, table, predictor_count):
    """Assert that the conditional average of x1 is that of a search in which x1 is fixed and x0 is absent."""
    expected = jaxsel.dredge(f"y ~ {total(predictor_count, 1)}", table, fixed="x1").average().coefficients()
    assert_close(selection.average().coefficients("conditional").loc["x1"], expected.loc["x1"])


@pytest.mark.parametrize("use_jax", [False, True])
def test_weights_and_averages_cover_every_model_not_only_the_kept(table, use_jax, request):
    if use_jax:
        request.getfixturevalue("compiled")
    models, bic, coef, variance = zip(*fit_all_subsets(table, TERMS))
    weight = np.exp((min(bic) - np.array(bic)) / 2)
    weight /= weight.sum()
    coef = pd.DataFrame(coef)
    variance = pd.DataFrame(variance)

    counts_before = kernel_call_counts.copy()
    selection = jaxsel.dredge(FORMULA, table, weights="w", criterion="BIC", keep=7)
    if use_jax:
        assert "reduce_subtree" in kernel_call_counts - counts_before

    best_indices = np.argsort(bic)[:7]
    assert list(selection.table["terms"]) == [models[index] for index in best_indices]
    assert_close(selection.table["weight"], weight[best_indices])
    assert_close(selection.coefficients, coef.iloc[best_indices][selection.coefficients.columns].to_numpy())
    for term, importance in selection.importance().items():
        assert importance == pytest.approx(weight[[term in model for model in models]].sum())
    for kind, is_averaged in {"full": coef.notna() | True, "conditional": coef.notna()}.items():
        normalized_weight = is_averaged.mul(weight, axis=0) / (weight @ is_averaged)
        mean = (normalized_weight * coef).sum()
        se = np.sqrt((normalized_weight * (variance.fillna(0) + (coef.fillna(0) - mean) ** 2)).sum())
        assert_close(selection.average().coefficients(kind)[["estimate", "se"]], pd.concat([mean, se], axis=1))


def test_row_order_term_order_and_units_do_not_change_the_result(table):
    rescaled = table.assign(x0=table.x0 * 1e9, x1=table.x1 * 1e-9 + 1e-7)
    shuffled = rescaled.sample(frac=1, random_state=0)
    expected = jaxsel.dredge(FORMULA, table)
    actual = jaxsel.dredge("y ~ " + " + ".join(reversed(TERMS)), shuffled)
    assert_close(by_model(actual), by_model(expected))
    assert_close(actual.average().predict(), expected.average().predict(), 1e-8, 1e-10)


def test_the_chunk_size_does_not_change_the_result(table, monkeypatch):
    formula = f"y ~ ({total(4)})^2 + {total(11, 4)}"
    expected = jaxsel.dredge(formula, table, keep=50)
    monkeypatch.setattr(plan, "_CHUNK_SECONDS", 1e-4)
    actual = jaxsel.dredge(formula, table, keep=50)
    assert_close(by_model(actual, "weight"), by_model(expected, "weight"))
    assert_close(actual.average().coefficients(), expected.average().coefficients())


@pytest.mark.parametrize("case", ["collinear", "nearly collinear", "nearly perfect fit", "few rows"])
def test_the_tree_equals_individual_fits_on_ill_conditioned_data(case, table):
    data = {
        "collinear": table.assign(x9=table.x0 - 2 * table.x1),
        "nearly collinear": table.assign(x9=table.x0 + 1e-8 * table.x0.std() * np.sin(table.index)),
        "nearly perfect fit": table.assign(y=table.x0 / table.x0.std() + 1e-7 * table.y),
        "few rows": table.head(9),
    }[case]
    selection = jaxsel.dredge(f"y ~ {total(10)}", data)
    listed = selection.subset(top=1024)
    assert_close(by_model(selection, "df"), by_model(listed, "df"))
    assert_close(by_model(selection), by_model(listed), 0, 1e-5)
    columns = ["estimate", "se"]
    assert_close(selection.average().predict()[columns], listed.average().predict()[columns], 1e-5)


def test_a_conditional_average_is_exact_when_its_weights_underflow(table):
    data = table.assign(y=table.x0 / table.x0.std() + 1e-4 * table.y)
    selection = jaxsel.dredge(f"y ~ {total(9)}", data, excludes=[("x0", "x1")])
    assert selection.importance()["x1"] == 0
    assert_conditional_average_equals_fixed_search(selection, data, predictor_count=9)


def test_a_conditional_average_includes_models_of_negligible_weight(table):
    data = table.assign(y=table.x0 / table.x0.std() + 0.6 * table.y)
    selection = jaxsel.dredge(f"y ~ {total(14)}", data, excludes=[("x0", "x1")])
    assert 0 < selection.importance()["x1"] < 1e-16
    assert_conditional_average_equals_fixed_search(selection, data, predictor_count=14)
