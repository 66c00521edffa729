"""The bootstrap and the other resampling analyses, against repeating the analysis on each replicate's table."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, assert_kernel_runs, total
from scipy import stats

import jaxsel
from jaxsel.analysis.resampling import driver
from jaxsel.analysis.resampling.percentiles import summarize_replicates
from jaxsel.analysis.resampling.samplers import read_sampler
from jaxsel.fitting import planner
from jaxsel.fitting.replicates.batches import ResampledRows
from jaxsel.runtime import devices

REPLICATE_COUNT = 6


@pytest.fixture
def frame(table):
    """`table` with 12 sites, a binary response `hit` and a count response `count`."""
    rng = np.random.default_rng(2)
    site = rng.integers(12, size=len(table))
    y = table["y"] + rng.normal(0, 0.7, 12)[site]
    hit = (y + rng.logistic(size=len(y)) > 0).astype(int)
    return table.assign(site=site, y=y, hit=hit, count=rng.poisson(np.exp(y / 2)))


def draw_replicate_tables(result, frame, response, replicate_count, method=None, clusters=None):
    """Return the replicates of `result.bootstrap(replicate_count)` as copies of `frame`."""
    batch = read_sampler(result._create_selector(), method, clusters).draw_batch(0, range(replicate_count))
    if not isinstance(batch, ResampledRows):
        return [frame.assign(**{response: y}) for y in batch.outcome.y]
    tables = [frame.iloc[rows].reset_index(drop=True) for rows in batch.rows]
    if not batch.draw_labels:
        return tables
    return [table.assign(site=labels) for table, labels in zip(tables, batch.draw_labels)]


def assert_equals_refits(bootstrap, select, tables, newdata):
    """Assert that `bootstrap` summarises the best models of `select` on each of `tables`."""
    # Replicates are fitted by maximum likelihood.
    models = [jaxsel.Model(replace(select(table).best._fitted, has_reml_inference=False)) for table in tables]

    expected_estimates = pd.DataFrame([model.coefficients["estimate"] for model in models])
    expected_estimates = expected_estimates.reindex(columns=bootstrap.estimates.columns).fillna(0)
    assert_close(bootstrap.estimates, expected_estimates.to_numpy(), 2e-4, 1e-9)

    term_frequency = pd.Series([term for model in models for term in model.terms]).value_counts() / len(models)
    assert_close(bootstrap.term_frequency, term_frequency.reindex(bootstrap.term_frequency.index, fill_value=0))
    model_frequency = pd.Series([model.terms for model in models]).value_counts() / len(models)
    assert dict(bootstrap.model_frequency[["terms", "frequency"]].to_numpy()) == pytest.approx(dict(model_frequency))

    predictions = np.array([model.predict(newdata)["estimate"] for model in models])
    expected_summary = [predictions.mean(0), predictions.std(0, ddof=1), *np.quantile(predictions, [0.025, 0.975], 0)]
    assert_close(bootstrap.predict(newdata), np.transpose(expected_summary), 1e-3, 1e-5)


def assert_replicates_equal_refits(select, frame, response, **sampling):
    result = select(frame)
    tables = draw_replicate_tables(result, frame, response, REPLICATE_COUNT, **sampling)
    assert_equals_refits(result.bootstrap(REPLICATE_COUNT, **sampling), select, tables, frame.head(4))


def assert_compiled_replicates_equal_refits(select, frame, response, replicate_count, **sampling):
    """Compile only the bootstrap, so that the kernel that runs is its kernel, and the refits are independent of it."""
    result = select(frame)
    with pytest.MonkeyPatch.context() as patch, assert_kernel_runs():
        patch.setattr(planner, "COMPILE_ABOVE", -1)
        bootstrap = result.bootstrap(replicate_count, **sampling)
    tables = draw_replicate_tables(result, frame, response, replicate_count, **sampling)
    assert_equals_refits(bootstrap, select, tables, frame.head(4))


@pytest.mark.parametrize(
    ("formula", "options", "sampling"),
    [
        (f"y ~ {total(8)}", {}, {}),
        ("y ~ (x0 + x1 + f)^2 + g + offset(x3 / 100)", {"weights": "w", "criterion": "BIC"}, {}),
        (f"y ~ {total(7)}", {"max_terms": 3}, {"clusters": "site"}),
        (f"y ~ {total(5)}", {"weights": "w"}, {"method": "residual"}),
        (f"y ~ 0 + {total(5)}", {}, {"method": "parametric"}),
        ("y ~ 0 + f + x0", {"criterion": "Cp", "fixed": "f"}, {}),
        (f"y ~ {total(10)}", {"prior": 0.2}, {}),
        ("hit ~ x0 + x1 + f", {"family": "binomial"}, {}),
        ("count ~ x0 + x1", {"family": "poisson"}, {"method": "parametric"}),
        ("y ~ x0 + x4 + (1 | site)", {}, {}),
        ("y ~ x0 + x4 + (1 | site)", {}, {"method": "residual"}),
        ("count ~ x0 + (1 | site) + (1 | h)", {"family": "poisson"}, {}),
    ],
)
def test_replicates_equal_refits(formula, options, sampling, frame):
    response = formula.split()[0]
    assert_replicates_equal_refits(partial(jaxsel.dredge, formula, **options), frame, response, **sampling)


@pytest.mark.parametrize(
    ("response", "family", "sampling"),
    [
        ("y", "gaussian", {}),
        ("hit", "binomial", {}),
        ("hit", "binomial", {"clusters": "site"}),
        ("hit", "binomial", {"method": "parametric"}),
        ("count", "negative_binomial", {}),
    ],
)
def test_compiled_replicates_equal_refits(response, family, sampling, frame):
    select = partial(jaxsel.dredge, f"{response} ~ {total(8 if family == 'gaussian' else 5)}", family=family)
    assert_compiled_replicates_equal_refits(select, frame, response, REPLICATE_COUNT, **sampling)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("hit", "binomial"), ("count", "poisson")])
def test_compiled_replicates_of_mixed_models_equal_refits(response, family, frame):
    select = partial(jaxsel.dredge, f"{response} ~ x0 + x4 + (1 | site)", family=family)
    assert_compiled_replicates_equal_refits(select, frame, response, replicate_count=3)


def test_replicates_of_a_stepwise_search_equal_refits(frame):
    assert_replicates_equal_refits(partial(jaxsel.step, f"y ~ {total(6)}", criterion="F"), frame, "y")


def test_replicates_of_a_comparison_equal_refits(frame):
    assert_replicates_equal_refits(partial(jaxsel.compare, ["y ~ x0 + x4", "y ~ x0 + x5"]), frame, "y")


def test_each_replicate_can_average_its_models(frame):
    select = partial(jaxsel.dredge, "hit ~ x0 + x1 + x5", family="binomial")
    selection = select(frame)
    bootstrap = selection.bootstrap(4, average=True)
    averages = [select(table).average() for table in draw_replicate_tables(selection, frame, "hit", 4)]
    assert_close(bootstrap.estimates, [average.coefficients()["estimate"] for average in averages], 1e-4, 1e-6)
    expected_predictions = np.mean([average.predict(frame)["estimate"] for average in averages], 0)
    assert_close(bootstrap.predict(frame)["estimate"], expected_predictions, 1e-4)


def test_a_subset_repeats_the_whole_search(frame):
    selection = jaxsel.dredge(f"y ~ {total(5)}", frame)
    assert_close(selection.subset(top=1).bootstrap(50).term_frequency, selection.bootstrap(50).term_frequency)


@pytest.mark.parametrize("method", ["case", "parametric"])
def test_a_seed_gives_one_result_whatever_the_chunks_and_threads(method, frame, monkeypatch):
    selection = jaxsel.dredge(f"y ~ {total(6)}", frame)
    expected = selection.bootstrap(300, seed=5, method=method).estimates
    monkeypatch.setattr(driver, "_MAX_CHUNK_ENTRIES", 7 * len(frame))
    monkeypatch.setattr(devices, "count_cores", lambda: 5)
    assert_close(selection.bootstrap(300, seed=5, method=method).estimates, expected, 1e-9)
    assert_close(selection.bootstrap(100, seed=5, method=method).estimates, expected.head(100), 1e-9)
    assert not np.allclose(selection.bootstrap(300, seed=6, method=method).estimates, expected)


@pytest.mark.parametrize("method", ["case", "residual", "parametric"])
def test_a_single_models_bands_are_near_its_analytic_intervals(method, frame):
    model = jaxsel.fit("y ~ x0 + x1", frame)
    bootstrap = pickle.loads(pickle.dumps(model.bootstrap(3000, method=method)))
    assert_close(bootstrap.coefficients["se"], model.coefficients["se"], 0.15)
    for interval in ["confidence", "prediction"]:
        actual = bootstrap.predict(frame.head(5), interval=interval)
        expected = model.predict(frame.head(5), interval=interval)
        assert_close(actual["upper"] - actual["lower"], expected["upper"] - expected["lower"], 0.2)


def test_a_summary_omits_nans_and_keeps_infinities_in_its_tails():
    columns = [[1, 2, 4, np.nan], [1, np.nan, np.nan, np.nan], [1, 2, 3, np.inf], [-np.inf, np.inf, np.nan, np.nan]]
    summary = summarize_replicates(np.transpose(columns), 0.5)
    assert_close(summary.estimate, [7 / 3, np.nan, np.inf, np.nan])
    assert_close(summary.se, [np.std([1, 2, 4], ddof=1), np.nan, np.inf, np.inf])
    assert_close(summary.lower, [1.5, np.nan, 1.75, -np.inf])
    assert_close(summary.upper, [3, np.nan, np.inf, np.inf])


def test_a_level_that_a_replicate_lacks_is_undetermined_there(frame):
    frame.loc[0, ["f", "y"]] = "z", 50.0
    bootstrap = jaxsel.fit("y ~ f", frame).bootstrap(200)
    assert 100 < bootstrap.coefficients.loc["fz", "replicates"] < 150
    assert bootstrap.predict(frame.head(1)).iloc[0].tolist() == pytest.approx([50, 0, 50, 50], abs=1e-8)


def test_bootstrap_weights_are_the_models_frequencies(frame):
    selection = jaxsel.dredge(f"y ~ {total(4)}", frame, criterion="Cp")
    average = selection.average("bootstrap", replicates=40)
    frequencies = dict(selection.bootstrap(40).model_frequency.to_numpy())
    assert dict(average.weights.to_numpy()) == pytest.approx(frequencies)
    slopes = {model.terms: model.coefficients["estimate"].get("x2", 0) for model in selection}
    expected = sum(slopes[terms] * frequency for terms, frequency in frequencies.items())
    assert average.coefficients().loc["x2", "estimate"] == pytest.approx(expected)


def test_a_parametric_test_of_linear_models_gives_the_f_tests_p_value(frame):
    smaller = jaxsel.fit("y ~ x0", frame.head(14))
    larger = jaxsel.fit("y ~ x0 + x1 + x5 + x6", frame.head(14))
    exact_p_value = jaxsel.lrt(smaller, larger, "F").p_value
    assert abs(jaxsel.lrt(smaller, larger).p_value - exact_p_value) > 0.06
    assert jaxsel.lrt(smaller, larger, replicates=999).p_value == pytest.approx(exact_p_value, abs=0.04)


def test_the_posi_constant_has_its_closed_form_for_one_slope_and_for_orthogonal_slopes():
    rng = np.random.default_rng(0)
    x = np.linalg.qr(np.c_[np.ones(2000), rng.normal(size=(2000, 5))])[0][:, 1:]
    frame = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] * 10 + rng.normal(size=2000))
    single_slope = jaxsel.dredge("y ~ x0", frame)
    assert_close(single_slope.simultaneous(), single_slope.best.coefficients.iloc[1:, :4], 1e-5)
    width = jaxsel.dredge(f"y ~ {total(5)}", frame).simultaneous().attrs["width"]
    assert width == pytest.approx(stats.norm.ppf((1 + 0.95**0.2) / 2), abs=0.015)


def test_simultaneous_intervals_refuse_anything_but_a_model_of_the_selection(frame):
    selection = jaxsel.dredge("y ~ x0", frame)
    for argument in (jaxsel.fit("y ~ x0", frame), selection):
        with pytest.raises(jaxsel.JaxselError, match="selection's own models"):
            selection.simultaneous(argument)


def test_a_split_fits_on_rows_that_the_selection_does_not_use(frame):
    formula = f"y ~ {total(6)}"
    model = jaxsel.dredge(formula, frame).split(0.4, seed=3, groups="site")
    inference_rows = model.residuals().index
    assert not set(frame["site"][inference_rows]) & set(frame["site"].drop(inference_rows))
    assert model.terms == jaxsel.dredge(formula, frame.drop(inference_rows)).best.terms
    assert_close(model.coefficients, jaxsel.fit(model.formula, frame.loc[inference_rows]).coefficients)
    assert not model.selected


def test_parametric_bands_of_selected_mixed_models_agree_with_their_predictions():
    schools = jaxsel.read_table(REFERENCE / "cases" / "lmm-two-way-nlschools" / "data.csv")
    main_effects = "IQ + GS + SES + factor(COMB)"
    all_pairs = f"({main_effects})^2"
    reduced = jaxsel.step(f"lang ~ {all_pairs} + (1 | class)", schools, criterion="LRT").best
    assert (reduced.drop1()["p_value"] < 0.05).all()

    fixed_parts = ["IQ", "IQ + SES", "IQ + SES + factor(COMB)", "IQ * factor(COMB) + SES", main_effects, all_pairs]
    comparison = jaxsel.compare([f"lang ~ {part} + (1 | class)" for part in fixed_parts], schools, criterion="BIC")
    confidence_set = comparison.subset(weight=0.95)
    weights = comparison.table["weight"]
    assert weights[: len(confidence_set) - 1].sum() < 0.95 <= weights[: len(confidence_set)].sum()

    newdata = pd.DataFrame({"IQ": [9, 12, 15], "GS": 25, "SES": 27, "COMB": 0})
    # A band that repeats the selection may be much wider than one that is conditional on it.
    for result, options, predictor, max_se_ratio in [
        (reduced, {}, reduced, 1.5),
        (confidence_set, {}, confidence_set.best, 3),
        (confidence_set, {"average": True}, confidence_set.average(), 3),
    ]:
        band = result.bootstrap(20, method="parametric", **options).predict(newdata)
        prediction = predictor.predict(newdata)
        assert prediction["estimate"].between(band["lower"], band["upper"]).all()
        assert (band["se"] / prediction["se"]).between(0.5, max_se_ratio).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "residual"}, "cannot be exchanged"),
        ({"method": "cluster"}, "needs `clusters`"),
        ({"method": "cases"}, "Did you mean 'case'"),
        ({"replicates": 10**6, "max_hours": 0.01}, "raise `max_hours`"),
        ({"replicates": 10**9}, "`replicates` must be"),
    ],
)
def test_an_invalid_bootstrap_option_raises_an_error_that_names_its_cause(options, message, frame):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.dredge("count ~ x0", frame, family="poisson").bootstrap(**options)
