"""Averages exclude the models that cannot estimate a quantity, if those hold under 0.001 of its weight."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from scipy import special

import jaxsel

ESTIMATE_COLUMNS = ["estimate", "se"]
MAX_EXCLUDED_WEIGHT = 0.001


def make_empty_cell_data(cell, interaction=0.0):
    """Return data with no row in `cell`, which is a level of `f` followed by a level of `h`."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(60, 2)), columns=list("ab"))
    data["f"] = np.tile(list("pqrs"), 15)
    data["h"] = np.tile(list("uvw"), 20)
    data["y"] = 1000 + data.a + rng.normal(size=60) + interaction * ((data.f == "q") & (data.h == "v"))
    return data[(data.f != cell[0]) | (data.h != cell[1])]


def make_separated_data():
    """Return binary data in which `site` separates the response."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(50, 4)).round(2), columns=list("abce"))
    return data.assign(site=np.repeat([f"s{i}" for i in range(10)], 5), y=rng.binomial(1, special.expit(data.a)))


def compute_reference_average(tables, weights, names, kind="full"):
    """Return the average of each of `names` over the models' `tables` with `weights`, and its excluded weight."""
    rows = {}
    for name in names:
        has_name = np.array([name in table.index for table in tables])
        estimates = [table.loc[name, ESTIMATE_COLUMNS] if name in table.index else [0, 0] for table in tables]
        value, se = np.array(estimates, float).T
        weight = np.asarray(weights) * (has_name | (kind == "full"))
        is_estimable = np.isfinite(value)
        excluded_weight = weight[~is_estimable].sum() / weight.sum()
        rows[name] = [np.nan, np.nan, 0]
        if excluded_weight < MAX_EXCLUDED_WEIGHT:
            mean = np.average(value[is_estimable], weights=weight[is_estimable])
            variance = np.average((se**2 + (value - mean) ** 2)[is_estimable], weights=weight[is_estimable])
            rows[name] = [mean, np.sqrt(variance), excluded_weight]
    return pd.DataFrame.from_dict(rows, orient="index", columns=[*ESTIMATE_COLUMNS, "excluded"])


def assert_matches_reference(actual, tables, weights, kind="full"):
    expected = compute_reference_average(tables, weights, actual.index, kind)
    assert_close(actual[ESTIMATE_COLUMNS], expected[ESTIMATE_COLUMNS], 1e-6, 1e-9)
    assert actual.attrs.get("excluded_weight", 0) == pytest.approx(expected["excluded"].max(), rel=0.03)


def dredge_case(case, **options):
    """Return a selection and rows to predict at. `case` is "separated", or the two levels of an empty cell."""
    if case == "separated":
        data = make_separated_data()
        return jaxsel.dredge("y ~ a + b + site", data, family="binomial", criterion="BIC", **options), data
    new_data = pd.DataFrame({"a": 0.0, "b": 1.0, "f": [case[0], "q"], "h": [case[1], "w"]})
    return jaxsel.dredge("y ~ a + b + f * h", make_empty_cell_data(case), criterion="BIC", **options), new_data


@pytest.mark.parametrize("case", ["pu", "pv", "sv", "separated"])
@pytest.mark.parametrize("method", ["exhaustive", "short_table", "bound", "subset", "compare"])
def test_coefficients_and_predictions_equal_the_reference_average(case, method):
    exhaustive, new_data = dredge_case(case)
    models = list(exhaustive)
    weights = exhaustive.table["weight"]
    selection = {
        "exhaustive": lambda: exhaustive,
        "short_table": lambda: dredge_case(case, keep=2)[0],
        "bound": lambda: dredge_case(case, search="bound")[0],
        "subset": lambda: exhaustive.subset(top=len(exhaustive)),
        "compare": lambda: jaxsel.compare(models, criterion="BIC"),
    }[method]()
    average = selection.average()
    for standardize in [None, "sd", "partial_sd"]:
        tables = [model.coefficient_table(standardize=standardize) for model in models]
        for kind in ["full", "conditional"]:
            assert_matches_reference(average.coefficients(kind, standardize=standardize), tables, weights, kind)
    assert average.coefficients(adjusted=True).notna().all(axis=None)
    for scale in ["link", "response"]:
        tables = [model.predict(new_data[:10], scale) for model in models]
        assert_matches_reference(average.predict(new_data[:10], scale), tables, weights)
    assert average.predict(new_data, interval="prediction").notna().all(axis=None)
    assert "Weight left out" in repr(average)


@pytest.mark.parametrize("case", ["pu", "sv"])
@pytest.mark.parametrize("aliased_weight", [0.00099, 0.00101])
def test_a_model_is_excluded_only_below_a_thousandth_of_the_weight(case, aliased_weight):
    selection, new_data = dredge_case(case)
    rows = [0, int(selection.table["terms"].map(len).argmax())]
    terms = [selection[row]._fitted.terms for row in rows]
    weights = np.array([1 - aliased_weight, aliased_weight])
    average = selection._average_with_weights([(0, model_terms) for model_terms in terms], weights, "given weights")
    assert_matches_reference(average.coefficients(), [selection[row].coefficients for row in rows], weights)
    assert_matches_reference(average.predict(new_data), [selection[row].predict(new_data) for row in rows], weights)
    assert average.predict(new_data)["estimate"].isna().tolist() == [aliased_weight > MAX_EXCLUDED_WEIGHT, False]
    expected_note = "0.00099 for" if aliased_weight < MAX_EXCLUDED_WEIGHT else "0.001 of the weight or more"
    assert expected_note in " ".join(repr(average).split())


def test_a_prediction_is_nan_if_a_high_weight_model_cannot_estimate_it():
    average = jaxsel.dredge("y ~ a + f * h", make_empty_cell_data("pu", interaction=5)).average()
    assert average.predict({"a": 0, "f": ["p", "q"], "h": "u"})["estimate"].isna().tolist() == [True, False]


def test_a_sampled_average_excludes_rare_draws():
    data = make_empty_cell_data("pu", interaction=2.25)
    new_data = {"a": 0, "b": 0, "f": "p", "h": "u"}
    exact = jaxsel.dredge("y ~ a + b + f * h", data).average()
    sampled = jaxsel.dredge("y ~ a + b + f * h", data, search="sample").average()
    assert 0 < sampled.predict(new_data).attrs["excluded_weight"] < MAX_EXCLUDED_WEIGHT
    assert_close(sampled.predict(new_data)[ESTIMATE_COLUMNS], exact.predict(new_data)[ESTIMATE_COLUMNS], 0, 0.05)
    assert (sampled.mc_errors() < 0.02).all()


def test_low_weight_models_with_inflation_on_the_boundary_are_excluded():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.normal(size=400), "f": np.tile(list("pqrstuvw"), 50)})
    data["y"] = (1 + rng.poisson(np.exp(2 + 0.2 * data.a))) * ((data.f == "p") | (rng.random(400) > 0.08))
    selection = jaxsel.dredge("y ~ a + zi(f)", data, family="poisson", criterion="BIC")
    average = selection.average()
    weights = selection.table["weight"]
    assert "boundary" in set(selection.table["status"])
    assert_matches_reference(average.coefficients(), [model.coefficients for model in selection], weights)
    assert average.coefficients().notna().all(axis=None)
    for scale in ["response", "link", "conditional", "inflation"]:
        expected = compute_reference_average([model.predict(data[:3], scale) for model in selection], weights, range(3))
        assert_close(average.predict(data[:3], scale)[ESTIMATE_COLUMNS], expected[ESTIMATE_COLUMNS], 1e-5)


def test_a_conditional_average_excludes_low_weight_models_where_the_weight_of_its_term_underflows():
    data = make_empty_cell_data("pu")
    selection = jaxsel.dredge("y ~ a + f * h", data, criterion=lambda loglik, df, n: -2 * loglik + 700 * df)
    rows_with_f = [row for row, terms in enumerate(selection.table["terms"]) if "f" in terms]
    assert selection.table["weight"][rows_with_f].sum() == 0
    expected = selection[rows_with_f[0]].coefficients.loc[["fq", "fr", "fs"], ESTIMATE_COLUMNS]
    conditional = selection.average().coefficients("conditional")
    assert_close(conditional.loc[expected.index, ESTIMATE_COLUMNS], expected)
    assert conditional.loc["fq:hv"].isna().all()


def test_a_checkpoint_gives_the_same_average(tmp_path):
    original, new_data = dredge_case("pu", checkpoint=tmp_path / "run.npz")
    reopened, _ = dredge_case("pu", checkpoint=tmp_path / "run.npz")
    assert reopened.average().predict(new_data).notna().all(axis=None)
    assert_close(reopened.average().coefficients(), original.average().coefficients())


@pytest.mark.parametrize(("estimate", "se"), [(np.inf, 1), (1e8, np.inf), (1e8, np.nan)])
def test_average_estimates_excludes_low_weight_models_without_an_estimate(estimate, se):
    actual = jaxsel.average_estimates([1, 3, estimate], [1, 1, 1e-4], [1, 1, se])
    assert_close(actual[ESTIMATE_COLUMNS], [[2, np.sqrt(2)]])
    assert actual.attrs["excluded_weight"] == pytest.approx(5e-5, rel=1e-3)
    assert not np.isfinite(jaxsel.average_estimates([1, 3, estimate], [1, 1, 0.01], [1, 1, se])["se"]).any()


def test_arithmetic_functions_reject_invalid_arguments():
    with pytest.raises(jaxsel.JaxselError, match="needs `se`"):
        jaxsel.average_estimates([1, 2], [1, 1], level=0.9)
    with pytest.raises(jaxsel.JaxselError, match="label"):
        jaxsel.average_estimates({"a": [1, 2]}, [1, 1], {"b": [1, 1]})
    with pytest.raises(jaxsel.JaxselError, match="-inf"):
        jaxsel.akaike_weights([1, -np.inf])


def test_compare_prints_the_success_level_and_describes_the_starred_model():
    data = make_separated_data().assign(y=lambda table: np.where(table.y, "yes", "no"))
    selection = jaxsel.compare(["y ~ a", "y ~ a + b"], data, family="binomial", criterion="BIC")
    note = selection.best._problem.outcome.note
    assert "yes" in note
    assert repr(selection).count(note) == repr(selection.average()).count(note) == 1
    assert "* This model adds one term to a better model" in repr(selection)
