"""Simulation studies reproduce known effects, and many responses equal one at a time."""

import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_kernel_runs, total
from scipy import stats

import jaxsel
from jaxsel.analysis.simulation.strategies import AveragingStrategy, BestModelStrategy


def create_table_generator(row_count, column_count, correlation=0.0):
    def generate_table(rng):
        independent = rng.normal(size=(column_count, row_count))
        shared = rng.normal(size=row_count)
        x = np.sqrt(1 - correlation) * independent + np.sqrt(correlation) * shared
        return {f"x{j}": column for j, column in enumerate(x)}

    return generate_table


def create_table(*sizes):
    return create_table_generator(*sizes)(np.random.default_rng(0))


def index_coefficients(study):
    return study.coefficients.set_index(["strategy", "coefficient"])


def test_an_omitted_correlated_predictor_biases_its_partner():
    strategies = {"both": "full", "omitted": "y ~ x0"}
    study = jaxsel.simulate(
        "y ~ x0 + x1", create_table_generator(100, 2, 0.6), {"x0": 1, "x1": 0.5}, strategies=strategies
    )
    both, omitted = (index_coefficients(study).loc[name, "x0"] for name in strategies)
    assert abs(both["bias"]) < 3 * both["bias_mcse"]
    assert abs(both["coverage"] - 0.95) < 3 * both["coverage_mcse"]
    assert abs(omitted["bias"] - 0.3) < 3 * omitted["bias_mcse"]
    assert omitted["coverage"] < 0.4


def test_the_noise_is_independent_of_a_design_with_the_same_seed():
    study = jaxsel.simulate("y ~ x0 + x1", create_table(100, 2), {}, strategies="full", replicates=2)
    assert study.estimates["se"].min() > 0.07


def test_a_redundant_predictor_inflates_standard_errors():
    x = pd.DataFrame(create_table(200, 2, 0.9))
    study = jaxsel.simulate(
        "~ x0 + x1", x, {"x0": 1}, parameters={"sigma": 2}, strategies=["true", "full"], replicates=4000
    )
    true, full = (index_coefficients(study).loc[name, "x0"] for name in ["true", "full"])
    assert full["mean_se"] / true["mean_se"] == pytest.approx((1 - x.corr().iloc[0, 1] ** 2) ** -0.5, rel=0.01)
    assert abs(true["variance"] - 4 / (199 * x["x0"].var())) < 3 * true["variance_mcse"]
    errors = study.summary[["prediction_error", "prediction_error_mcse"]].to_numpy()
    assert (np.abs(errors[:, 0] - np.array([2, 3]) * 4 / 200) < 3 * errors[:, 1]).all()


def test_stepwise_p_values_reject_too_often_while_splitting_and_posi_hold_their_level():
    strategies = ["full", "backward AIC", "split AIC", "posi AIC"]
    study = jaxsel.simulate(f"y ~ {total(6)}", create_table(60, 6, 0.3), {}, strategies=strategies, replicates=400)
    full, stepwise, split, posi = (row for _, row in study.summary.iterrows())
    assert stepwise["conditional_type_I_error"] > 0.25
    for valid in (full, split):
        assert abs(valid["conditional_type_I_error"] - 0.05) < 3 * valid["conditional_type_I_error_mcse"]
    assert stepwise["familywise_error"] > 0.2
    assert 0 < posi["familywise_error"] < 0.05 + 2 * posi["familywise_error_mcse"]


def test_bic_is_consistent_and_aic_is_not():
    small, large = (
        jaxsel.simulate(f"y ~ {total(6)}", create_table(rows, 6), {"x0": 1, "x1": 1}, strategies=["AIC", "BIC"]).summary
        for rows in (100, 5000)
    )
    assert small["true_model"][1] < 0.9 < 0.975 < large["true_model"][1]
    assert abs(large["true_model"][0] - 0.8427**4) < 3 * large["true_model_mcse"][0]


@pytest.mark.parametrize("is_generated", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_batched_data_sets_equal_one_at_a_time(is_generated, is_compiled, table, monkeypatch):
    def run_study():
        data = (lambda rng: table.drop(columns="y").sample(100, random_state=rng)) if is_generated else table
        formula = f"y ~ {total(8)}" if is_compiled else "y ~ x0 * f + x1 + x2 + x3 + offset(x4 / 100)"
        true = {"(Intercept)": 3, "x0": 0.5 / table["x0"].std()}
        return jaxsel.simulate(formula, data, true, weights="w", strategies=["full", "BIC", "average"], replicates=6)

    monkeypatch.setattr("jaxsel.fitting.planner.COMPILE_ABOVE", -1 if is_compiled else 1)
    with assert_kernel_runs() if is_compiled else nullcontext():
        batched = pickle.loads(pickle.dumps(run_study()))
    for strategy_class in (BestModelStrategy, AveragingStrategy):
        monkeypatch.setattr(strategy_class, "batched_search", None)
    single = run_study()
    for name in ["estimates", "summary", "selection", "coefficients"]:
        pd.testing.assert_frame_equal(getattr(batched, name), getattr(single, name), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("~ x0 + x1", {"family": "binomial", "weights": "trials"}),
        ("~ x0 + x1", {"family": "negative_binomial", "parameters": {"theta": 3}}),
        ("~ x0 + x1", {"family": "gamma", "link": "log", "parameters": {"dispersion": 0.2}}),
        ("~ x0 + x1 + (1 | site)", {"parameters": {"site": 0.5}}),
    ],
)
def test_every_model_class_recovers_its_truth(formula, options):
    x = create_table(200, 2) | {"site": np.arange(200) % 20, "trials": np.full(200, 5)}
    study = jaxsel.simulate(formula, x, {"(Intercept)": 0.5, "x0": 0.4}, strategies="full", replicates=60, **options)
    actual = study.coefficients
    assert (actual["bias"].abs() < 3.5 * actual["bias_mcse"]).all()
    assert_close(actual["mean_se"], np.sqrt(actual["variance"]), 0.3)


def test_shrinkage_and_averaging_predict_weak_effects_better_than_the_full_model():
    true = {f"x{j}": 0.08 for j in range(8)}
    strategies = ["full", "average", "ridge", "lasso", ("forward", jaxsel.CV(3))]
    study = jaxsel.simulate(f"y ~ {total(8)}", create_table(40, 8), true, strategies=strategies, replicates=12)
    errors = study.summary.set_index("strategy")["prediction_error"]
    assert errors.drop("full").max() < errors["full"]
    assert "forward CV" in str(study)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_many_responses_equal_one_dredge_each(family, table):
    rng = np.random.default_rng(0)
    names = ["oak", "ash", "white elm", "yew"]
    table = table.assign(**{name: 1.0 * rng.poisson(np.exp(table["y"] / 3) * 10**k) for k, name in enumerate(names)})
    table.loc[:9, "ash"] = table.loc[20, "x0"] = np.nan
    with pytest.warns(jaxsel.JaxselWarning, match=r"1 of 5 responses.*fir: It is constant"):
        actual = jaxsel.dredge_each("~ x0 + x1 + f", table.assign(fir=0), [*names, "fir"], family=family)
    assert actual.table.loc["fir", "terms"] is None
    for name in names:
        selection = jaxsel.dredge(f"`{name}` ~ x0 + x1 + f", table, family=family)
        assert actual.table.loc[name].tolist() == [selection.best.terms, selection.n_obs]
        assert_close(actual.importance.loc[name], selection.importance(), 1e-6, 1e-12)
        for actual_table, expected_table in [
            (actual.coefficients, selection.average().coefficients()),
            (actual.best_coefficients, selection.best.coefficients),
        ]:
            assert_close(
                actual_table.set_index(["response", "coefficient"]).loc[name].dropna(),
                expected_table.iloc[:, :4],
                1e-6,
                1e-12,
            )
    assert "(not fitted)" in str(actual)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coefficients": {"X0": 1}}, "Did you mean 'x0'"),
        ({"strategies": ["averge"]}, "Did you mean 'average'"),
        ({"strategies": ["y ~ x7"]}, "Unknown term"),
        ({"parameters": {"sd": 1}}, "Unknown parameter"),
        ({"family": "poisson", "link": "identity"}, "cannot have"),
        ({"family": "poisson", "strategies": "posi"}, "need linear models"),
    ],
)
def test_an_invalid_argument_error_names_its_cause(options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.simulate("y ~ x0 + x1", create_table(30, 2), **{"coefficients": {"x0": 1}} | options)


def test_error_rates_are_unconditional_unless_named_conditional():
    study = jaxsel.simulate("y ~ x0 + x1", create_table(200, 2), {"x0": 0.1}, strategies=["BIC"], replicates=2000)
    rates = study.selection.set_index("term")["rate"]
    summary = study.summary.iloc[0]
    # At 200 rows BIC's threshold is above the test's, so every selected term is rejected.
    assert summary["type_I_error"] == pytest.approx(rates["x1"])
    assert summary["conditional_type_I_error"] == 1
    weak = index_coefficients(study).loc["BIC", "x0"]
    assert weak[["rejection", "conditional_rejection"]].tolist() == pytest.approx([rates["x0"], 1])


def test_prediction_error_lies_within_its_monte_carlo_error():
    row_count = 50
    expected = 0.25 + 1.25 * (1 / row_count + (1 + 1 / row_count) / (row_count - 3))  # exact for Gaussian predictors
    for seed in range(4):
        study = jaxsel.simulate(
            "y ~ x0 + x1", create_table_generator(row_count, 2), {"x0": 1, "x1": 0.5}, strategies=["y ~ x0"], seed=seed
        )
        summary = study.summary.iloc[0]
        assert abs(summary["prediction_error"] - expected) < 3 * summary["prediction_error_mcse"]


def test_monte_carlo_errors_match_the_standard_deviation_over_seeds():
    studies = [
        jaxsel.simulate(
            f"y ~ {total(3)}", create_table_generator(30, 3), {"x0": 0.4}, strategies=["AIC"], replicates=128, seed=seed
        )
        for seed in range(30)
    ]
    for name, row in [("summary", 0), ("selection", 0), ("coefficients", 1)]:
        table = pd.DataFrame([getattr(study, name).iloc[row] for study in studies])
        for column in table.filter(like="_mcse"):
            assert table[column.removesuffix("_mcse")].std() / table[column].mean() == pytest.approx(1, abs=0.4), column


@pytest.mark.parametrize("strategy", ["lasso", "elastic_net", "true", "BIC", "backward", "split", "average"])
def test_strategies_honour_fixed_and_max_terms(strategy):
    true = {"x0": 1} if strategy == "true" else {"x0": 1, "x1": 0.6, "x2": 0.6}
    study = jaxsel.simulate(
        f"y ~ {total(4)}", create_table(50, 4), true, strategies=[strategy], fixed="x3", max_terms=2, replicates=4
    )
    assert study.selection.set_index("term")["rate"]["x3"] == pytest.approx(1)
    assert 1.5 < study.summary["size"][0] <= 2 + 1e-9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategies": ["BIC", "ridge"], "max_terms": 1}, "'ridge' cannot honour `max_terms`"),
        ({"strategies": ["adaptive"], "excludes": {"x0": "x1"}}, "`excludes`"),
        ({"strategies": ["lasso"], "excludes": {"x0": "x1"}}, "`excludes`"),
        ({"strategies": ["lasso"], "requires": {"x0": "x1"}}, "`requires`"),
        ({"strategies": ["full"], "max_terms": 1}, "`max_terms`"),
        ({"strategies": ["y ~ x0"], "fixed": "x1"}, "`fixed`"),
        ({"strategies": ["y ~ x0"], "requires": {"x0": "x1"}}, "`requires`"),
        ({"strategies": ["y ~ 0 + x0"]}, "intercept"),
        ({"strategies": ["y ~ x0 + offset(x1)"]}, "offsets"),
        ({"strategies": ["y ~ ."]}, "list its terms"),
        ({"alpha": 0.01}, "`alpha`"),
        ({"strategies": ["lasso"], "level": 0.9}, "`level`"),
        ({"parameters": {"sigma": [1, 2]}}, "one number"),
        (
            {"data": lambda rng: create_table_generator(30, 2)(rng) | {"y": rng.normal(size=30)}},
            "returns the response y",
        ),
        ({"formula": "cbind(yes, no) ~ x0", "family": "binomial"}, "cbind"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_rejected(options, message):
    arguments = {"formula": "y ~ x0 + x1", "data": create_table(30, 2), "coefficients": {"x0": 1}}
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.simulate(**arguments | options)


@pytest.mark.parametrize("response", ["y", "log(y)"])
def test_a_tables_response_column_is_not_used_and_the_printout_says_so(response):
    actual, expected = (
        jaxsel.simulate(f"{response} ~ .", table, {"x0": 1}, replicates=5)
        for table in (create_table(30, 2) | {"y": np.arange(30.0)}, create_table(30, 2))
    )
    pd.testing.assert_frame_equal(actual.estimates, expected.estimates)
    assert "column y was not used" in str(actual)


def test_dredge_each_rejects_a_response_in_its_formula(table):
    with pytest.raises(jaxsel.JaxselError, match=r"response log\(y\)"):
        jaxsel.dredge_each("log(y) ~ x0", table, ["y"])


def test_each_response_has_its_own_dispersion_under_qaicc():
    rng = np.random.default_rng(0)
    table = create_table(60, 2) | {"oak": rng.negative_binomial(1, 0.1, 60), "ash": rng.negative_binomial(4, 0.5, 60)}
    options = {"family": "poisson", "criterion": "QAICc"}
    actual = jaxsel.dredge_each("~ x0 + x1", table, ["oak", "ash"], **options)
    for name in ("oak", "ash"):
        selection = jaxsel.dredge(f"{name} ~ x0 + x1", table, **options)
        assert_close(actual.importance.loc[name], selection.importance(), 1e-6)
        coefficients = actual.coefficients.set_index(["response", "coefficient"]).loc[name]
        assert_close(coefficients, selection.average().coefficients().iloc[:, :4], 1e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_mixed_models_intervals_are_those_of_fit(family):
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(6), 8)
    table = {"site": site, "treated": site % 2, "x": rng.normal(size=48)}
    table["oak"] = rng.poisson(np.exp(2 + 0.4 * table["x"] + rng.normal(0, 0.5, 6)[site]))
    right_side = "~ treated + x + (1 | site)"
    actual = jaxsel.dredge_each(right_side, table, ["oak"], family=family, fixed="treated").best_coefficients
    expected = jaxsel.fit(f"oak {right_side}", table, family=family).coefficients
    columns = ["estimate", "se", "lower", "upper"]
    assert_close(actual.set_index("coefficient")[columns], expected[columns], 1e-4)


def test_a_simulated_group_level_test_has_the_groups_degrees_of_freedom():
    site = np.repeat(np.arange(6), 5)
    table = {"site": site, "treated": site % 2}
    study = jaxsel.simulate(
        "y ~ treated + (1 | site)", table, {}, parameters={"site": 5}, strategies="full", replicates=3
    )
    slopes = study.estimates.query("coefficient == 'treated'")
    assert_close((slopes["upper"] - slopes["estimate"]) / slopes["se"], stats.t.ppf(0.975, 4), 1e-3)
