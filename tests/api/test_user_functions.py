"""Users' criteria, extras, priors and losses pickle with their results, and may be written in jax.numpy."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from subprocesses import run_python

import jaxsel

FORMULA = "y ~ X1 + X2 + X3"
CANDIDATES = ["y ~ X1", "y ~ X1 + X2"]


def copy_by_pickling(result):
    return pickle.loads(pickle.dumps(result))


def create_criterion():
    return lambda loglik, df, n: -2 * loglik + 3 * df


def create_cv():
    return jaxsel.CV(3, loss=lambda y, predicted: abs(y - predicted))


@pytest.mark.parametrize("search", ["exhaustive", "bound", "sample"])
def test_a_selection_with_lambdas_pickles(cement, search):
    extra = {"size": lambda model: model.df, "other": create_criterion(), "error": create_cv()}
    options = {"criterion": create_criterion(), "prior": lambda size: 1 + size, "extra": extra, "mc_error": 0.2}
    selection = jaxsel.dredge(FORMULA, cement, search=search, **options)
    restored = copy_by_pickling(selection)
    pd.testing.assert_frame_equal(restored.table, selection.table)
    pd.testing.assert_frame_equal(restored.subset(top=2).table, selection.subset(top=2).table)
    assert_close(copy_by_pickling(selection.average()).coefficients(), selection.average().coefficients())


@pytest.mark.parametrize("create_ranking_criterion", [create_criterion, create_cv])
@pytest.mark.parametrize(
    "run_analysis",
    [
        lambda data, criterion: jaxsel.dredge(FORMULA, data, criterion=criterion),
        lambda data, criterion: jaxsel.compare(CANDIDATES, data, criterion=criterion),
        lambda data, criterion: jaxsel.step(FORMULA, data, criterion=criterion),
        lambda data, criterion: jaxsel.dredge(FORMULA, data, criterion=criterion).bootstrap(3),
    ],
    ids=["dredge", "compare", "step", "bootstrap"],
)
def test_a_result_ranked_by_a_lambda_pickles(cement, run_analysis, create_ranking_criterion):
    result = run_analysis(cement, create_ranking_criterion())
    assert copy_by_pickling(result).to_markdown() == result.to_markdown()


def test_functions_in_jax_numpy_are_float64(cement):
    import jax.numpy as jnp

    def compute_table(xp):
        return jaxsel.dredge(
            FORMULA,
            cement,
            criterion=lambda loglik, df, n: -2 * loglik + df * xp.log(n),
            extra={"root": lambda model: xp.sqrt(-model.loglik), "ratio": lambda loglik, df, n: xp.divide(loglik, df)},
            prior=lambda size: xp.exp(-size / 3),
        ).table

    pd.testing.assert_frame_equal(compute_table(jnp), compute_table(np), rtol=1e-13, atol=1e-13)
    assert jnp.ones(1).dtype == np.float32


def test_a_prior_may_be_a_jax_array(cement):
    import jax.numpy as jnp

    for prior in 0.25, [1.0, 2.0, 4.0, 8.0]:
        expected = jaxsel.dredge(FORMULA, cement, prior=prior).table.weight
        assert_close(jaxsel.dredge(FORMULA, cement, prior=jnp.asarray(prior)).table.weight, expected)


def test_a_user_function_is_float64_if_it_imports_jax_and_otherwise_does_not_load_jax():
    code = """
import sys, jaxsel
data = jaxsel.datasets.load("cement")
jaxsel.dredge("y ~ X1", data, criterion=lambda loglik, df, n: df - loglik, extra=lambda model: 1).table
print("jax" in sys.modules)

def compute_bic(loglik, df, n):
    import jax.numpy as jnp
    return -2 * loglik + df * jnp.log(n)

actual = jaxsel.dredge("y ~ X1", data, criterion=compute_bic).table.delta
expected = jaxsel.dredge("y ~ X1", data, criterion="BIC").table.delta
print(abs(actual - expected).max() < 1e-12)
"""
    assert run_python(code) == "False\nTrue\n"
