"""The set of candidate models under constraints, and the errors for invalid or oversized searches."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from helpers import total

import jaxsel


def sample_term_pairs(rng, terms, max_count):
    """Return up to `max_count` random pairs of distinct `terms`."""
    return [tuple(rng.choice(terms, 2, replace=False).tolist()) for _ in range(rng.integers(max_count + 1))]


def list_admissible_models(terms, requires, excludes, fixed, min_terms, max_terms):
    """Return the subsets of `terms` that satisfy the constraints and marginality, by brute force."""
    requirements = [*requires, *((term, variable) for term in terms for variable in term.split(":"))]
    return {
        model
        for size in range(min_terms, max_terms + 1)
        for model in itertools.combinations(terms, size)
        if set(fixed) <= set(model)
        and all(required in model for term, required in requirements if term in model)
        and not any(first in model and second in model for first, second in excludes)
    }


@pytest.mark.parametrize("seed", range(25))
def test_the_models_are_exactly_those_that_satisfy_the_constraints(seed, table):
    rng = np.random.default_rng(seed)
    terms = [*(f"x{index}" for index in range(9)), "x0:x1", "x1:x2"]
    formula = "y ~ " + " + ".join(terms)
    has_size_limits = seed % 2 == 1
    options = {
        "requires": sample_term_pairs(rng, terms, max_count=2),
        "excludes": sample_term_pairs(rng, terms, max_count=2),
        "fixed": rng.choice(terms, rng.integers(2)).tolist(),
        "min_terms": int(rng.integers(3)) if has_size_limits else 0,
        "max_terms": int(rng.integers(4, 12)) if has_size_limits else len(terms),
    }
    expected = list_admissible_models(terms, **options)
    if not expected:
        with pytest.raises(jaxsel.JaxselError, match="No model is admissible"):
            jaxsel.dredge(formula, table, **options)
        return
    selection = jaxsel.dredge(formula, table, **options)
    assert selection.n_models == len(expected)
    assert set(selection.table["terms"]) == expected


def test_marginality_counts_match_r(table):
    assert jaxsel.dredge("y ~ f / x0", table).n_models == 3
    assert jaxsel.dredge(f"y ~ ({total(5)})^2", table).n_models == 1450


def test_requires_matches_term_names_regardless_of_whitespace(table):
    selection = jaxsel.dredge("y ~ x0 + I(x0^2)", table, requires={"I( x0 ^ 2 )": "x0"})
    assert set(selection.table["terms"]) == {(), ("x0",), ("x0", "I(x0^2)")}


def test_a_search_can_have_more_than_64_terms():
    wide_table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 150))).add_prefix("x")
    wide_table["x0"] = wide_table["x70"] - wide_table["x149"] + 0.1 * wide_table["x0"]
    selection = jaxsel.dredge("x0 ~ .", wide_table, max_terms=2)
    assert selection.n_models == 1 + 149 + math.comb(149, 2)
    assert selection.best.terms == ("x70", "x149")


@pytest.mark.parametrize(("term_count", "count_pattern"), [(45, "35,184,372,088,832"), (300, "2.04e\\+90")])
def test_an_oversized_search_raises_an_error_with_its_model_count(term_count, count_pattern):
    wide_table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, term_count + 1))).add_prefix("x")
    with pytest.raises(jaxsel.JaxselError, match=f"{count_pattern} models, which would take .*max_terms.*max_hours"):
        jaxsel.dredge("x0 ~ .", wide_table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": "X5"}, "Unknown term 'X5' in `fixed`"),
        ({"criterion": "AICC2"}, "Did you mean 'AICc'"),
        ({"family": "gausian"}, "Did you mean 'gaussian'"),
        ({"max_terms": -1}, "max_terms"),
        ({"max_terms": 1, "fixed": ["X1", "X2"]}, "2 terms are fixed"),
        ({"min_terms": 4, "excludes": [("X1", "X2")]}, "No model is admissible"),
        ({"max_correlation": 70}, "from 0 to 1"),
        ({"keep": 0}, "keep"),
        ({"weights": [1, 2]}, "each of the 13 rows"),
        ({"weights": [-1] * 13}, "row 1"),
    ],
)
def test_an_invalid_option_raises_an_error_that_names_it(options, message, cement):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.dredge("y ~ .", cement, **options)
