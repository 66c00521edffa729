"""Cross-validation, against refitting each model to each fold."""

import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, assert_close, assert_kernel_runs, by_model, total

import jaxsel
from jaxsel import CV
from jaxsel.fitting import planner
from jaxsel.search.criteria import read_criterion

TEXTBOOK = REFERENCE.parent / "textbook"


@pytest.fixture
def frame(table):
    """`table` with 15 sites, 5 folds, a binary response `hit` and a count response `count`."""
    rng = np.random.default_rng(1)
    site = np.arange(len(table)) % 15
    y = table["y"] + rng.normal(0, 0.7, 15)[site]
    counts = rng.negative_binomial(3, 3 / (3 + np.exp(1 + y / 2)))
    fold = rng.integers(5, size=len(table))
    return table.assign(site=site, fold=fold, y=y, hit=(y > 0.3).astype(int), count=counts)


def predict_by_refitting(formula, frame, labels, groups=False, **options):
    """Return each row's prediction from a fit without its fold in `labels`, by maximum likelihood as in CV."""
    is_mixed = "|" in formula
    if is_mixed:
        options["reml"] = False
    parts = []
    for label in np.unique(labels):
        model = jaxsel.fit(formula, frame[labels != label], **options)
        parts.append(model.predict(frame[labels == label], groups=groups and is_mixed)["estimate"])
    return pd.concat(parts).sort_index()


def test_leave_one_out_gives_the_textbooks_values():
    result = jaxsel.fit("log(brain) ~ log(body)", TEXTBOOK / "mammals.csv").cross_validate(CV("loo"))
    assert (result.error, result.adjusted) == pytest.approx((0.491865, 0.4916571), abs=5e-7)
    nodal = jaxsel.fit("r ~ stage + xray + acid", TEXTBOOK / "nodal.csv", family="binomial")
    assert nodal.cross_validate(CV("loo", loss="misclassification")).error == pytest.approx(0.1886792, abs=1e-7)
    custom_loss = nodal.cross_validate(CV("loo", loss=lambda y, predicted: abs(y - predicted) > 0.5))
    assert custom_loss.error == pytest.approx(0.1886792, abs=1e-7)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x0 * f + x1 + offset(x2 / 100)", {"weights": "w"}),
        ("y ~ 0 + f + g + x0", {}),
        ("hit ~ x0 + g", {"family": "binomial"}),
        ("count ~ x0 + g", {"family": "negative_binomial"}),
        ("y ~ x0 + x1 + (1 | site)", {}),
        ("count ~ x0 + (1 | site)", {"family": "poisson"}),
    ],
)
def test_batched_folds_equal_refits(formula, options, frame):
    selection = jaxsel.dredge(formula, frame, criterion=CV("fold", loss="squared"), **options)
    weights = frame["w"] if "weights" in options else pd.Series(1.0, frame.index)
    fold_weights = weights.groupby(frame["fold"]).sum()
    y = frame[formula.split()[0]]
    for model, error, se in zip(selection, selection.table["CV"], selection.table["cv_se"]):
        losses = (y - predict_by_refitting(model.formula, frame, frame["fold"], groups=True, **options)) ** 2
        fold_errors = (losses * weights).groupby(frame["fold"]).sum() / fold_weights
        fold_variance = np.average((fold_errors - error) ** 2, weights=fold_weights)
        assert error == pytest.approx(np.average(losses, weights=weights), rel=1e-4)
        assert se == pytest.approx(np.sqrt(fold_variance / (len(fold_weights) - 1)), rel=1e-3)


def test_compiled_folds_equal_numpy_folds(frame, monkeypatch):
    model = jaxsel.fit("hit ~ x0 + x1", frame, family="binomial")._fitted
    validator = read_criterion(CV("fold"), model.problem).validator
    monkeypatch.setattr(planner, "COMPILE_ABOVE", np.inf)
    expected = validator.compute_errors(model.fits)
    monkeypatch.setattr(planner, "COMPILE_ABOVE", -1)
    with assert_kernel_runs():
        assert_close(validator.compute_errors(model.fits), expected, 1e-5)


@pytest.mark.parametrize("has_rare_level", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_tree_equals_the_listed_models(frame, has_rare_level, is_compiled, request):
    if is_compiled:
        request.getfixturevalue("compiled")
    frame.loc[:1, "f"] = "A" if has_rare_level else "a"
    formula = f"y ~ {total(11 if is_compiled else 9)} + f + g"
    folds = np.arange(len(frame)) // 15
    options = {"weights": "w", "keep": 300, "fixed": "f" if has_rare_level else None}
    with assert_kernel_runs() if is_compiled else nullcontext():
        tree = jaxsel.dredge(formula, frame, criterion=CV(folds), **options)
    listed = jaxsel.dredge(formula, frame, criterion=CV(folds, loss=lambda y, mean: (y - mean) ** 2), **options)
    for column in ["CV", "cv_se", "loglik", "df"]:
        assert_close(by_model(tree, column), by_model(listed, column))
    assert tree.n_models == listed.n_models
    assert tree.best_by_size()["terms"].tolist() == listed.best_by_size()["terms"].tolist()


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_the_closed_form_equals_leaving_each_row_out(frame, loss):
    frame = frame.head(30)
    formula = "y ~ x0 + g"
    power = 2 if loss == "squared" else 1
    losses = (frame["y"] - predict_by_refitting(formula, frame, frame.index, weights="w")).abs() ** power
    selection = jaxsel.dredge(formula, frame, weights="w", criterion=CV("loo", loss=loss), min_terms=2)
    assert selection.table["CV"][0] == pytest.approx(np.average(losses, weights=frame["w"]))
    actual = selection.best.cross_validate(CV("loo", loss=loss))
    expected = selection.best.cross_validate(CV("loo", loss=lambda y, mean: abs(y - mean) ** power))
    assert (actual.error, actual.adjusted, actual.se) == pytest.approx((expected.error, expected.adjusted, expected.se))


def test_a_level_that_a_training_fold_lacks_is_not_scored_whatever_its_name(frame):
    selections = []
    for name in ["A", "z"]:
        with_rare_level = frame.assign(f=frame["f"].mask(frame.index == 3, name))
        selections.append(jaxsel.dredge("y ~ x0 + f", with_rare_level, criterion=CV("fold")))
        assert "1 held-out row has a level" in " ".join(str(selections[-1]).split())
    assert selections[0].table["CV"].notna().all()
    assert_close(by_model(selections[0], "CV"), by_model(selections[1], "CV"))
    with pytest.raises(jaxsel.JaxselError, match="No held-out row can be predicted"):
        jaxsel.dredge("y ~ x0 + f", frame, criterion=CV(groups="f"))


def assign_folds(cv, formula, frame, **options):
    """Return the fold of each row of `frame` in each repeat of `cv`."""
    return jaxsel.dredge(formula, frame, criterion=cv, max_terms=0, **options)._criterion.validator.labels


def test_folds_are_stratified_grouped_blocked_and_repeated(frame):
    (binary,) = assign_folds(CV(5), "hit ~ x0", frame, family="binomial")
    assert np.ptp(frame.groupby(binary)["hit"].sum()) <= 1
    (by_level,) = assign_folds(CV(5, stratify="h"), "y ~ x0", frame)
    assert np.ptp(pd.crosstab(by_level, frame["h"]), axis=0).max() <= 1
    for cv, formula in [(CV(5, groups="site"), "y ~ x0"), (CV(5), "y ~ x0 + (1 | site)")]:
        assert (pd.Series(assign_folds(cv, formula, frame)[0]).groupby(frame["site"]).nunique() == 1).all()
    assert assign_folds(CV(3, blocked=True), "y ~ x0", frame)[0].tolist() == [0] * 50 + [1] * 50 + [2] * 50
    repeated = assign_folds(CV(5, repeats=3, seed=4), "y ~ x0", frame)
    model = jaxsel.fit("y ~ x0", frame)
    assert len(np.unique(repeated, axis=0)) == 3
    assert model.cross_validate(CV(5, repeats=3, seed=4)).error == pytest.approx(
        np.mean([model.cross_validate(CV(labels)).error for labels in repeated])
    )


def test_compare_and_step_use_the_same_folds_as_dredge(frame):
    cv = CV(5, loss="squared")
    table = by_model(jaxsel.dredge("y ~ x0 + x1 + x5", frame, criterion=cv), "CV")
    compared = by_model(jaxsel.compare(["y ~ x0", "y ~ x1 + x5"], frame, criterion=cv), "CV")
    assert_close(compared, table[compared.index])
    steps = jaxsel.step("y ~ x0 + x1 + x5", frame, criterion=cv)
    assert_close(steps.path["CV"], table[["+".join(terms) for terms in steps.path["terms"]]].to_numpy())
    assert steps.path["cv_se"].gt(0).all()


def test_models_with_and_without_groups_share_their_folds(frame):
    selection = jaxsel.compare({"plain": "y ~ x0", "mixed": "y ~ x0 + (1 | site)"}, frame, criterion=CV(5))
    expected = jaxsel.fit("y ~ x0", frame).cross_validate(CV(5, groups="site"))
    assert selection.table.set_index("model").loc["plain", ["CV", "cv_se"]].tolist() == pytest.approx(
        [expected.error, expected.se]
    )


@pytest.mark.parametrize("keep", [3, 1000])
def test_the_one_standard_error_rule_takes_the_smallest_model_within_the_limit(frame, keep):
    table = jaxsel.dredge(f"y ~ {total(7)}", frame, criterion=CV()).table
    within_one_se = table[table["CV"] <= table["CV"][0] + table["cv_se"][0]]
    expected = min(within_one_se["terms"], key=len)
    assert len(expected) < len(table["terms"][0])
    assert jaxsel.dredge(f"y ~ {total(7)}", frame, criterion=CV(), keep=keep).one_standard_error().terms == expected
    assert jaxsel.step(f"y ~ {total(7)}", frame, criterion=CV()).one_standard_error().terms in set(
        within_one_se["terms"]
    )


@pytest.mark.parametrize("select", [jaxsel.dredge, jaxsel.step])
def test_nested_cross_validation_repeats_the_selection(frame, select):
    formula = f"y ~ {total(9)}"
    losses = []
    for fold, test_rows in frame.groupby("fold"):
        best = select(formula, frame[frame["fold"] != fold]).best
        losses.extend((best.predict(test_rows)["estimate"] - test_rows["y"]) ** 2)
    assert select(formula, frame).cross_validate(CV("fold")).error == pytest.approx(np.mean(losses))


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("hit", "binomial")])
def test_stacking_weights_meet_the_conditions_for_a_minimum(response, family, frame):
    selection = jaxsel.dredge(f"{response} ~ x0 + x1 + x2", frame, family=family, keep=2)
    average = selection.average("stacking", cv=CV("fold"))
    models = list(selection.subset(top=8))
    weight_of_terms = average.weights.set_index("terms")["weight"].to_dict()
    weights = np.array([weight_of_terms.get(model.terms, 0) for model in models])
    means = np.array([predict_by_refitting(model.formula, frame, frame["fold"], family=family) for model in models])
    mean = weights @ means
    variance = 1 if family == "gaussian" else mean * (1 - mean)
    slopes = (means - mean) @ ((mean - frame[response].to_numpy()) / variance)
    assert weights.sum() == pytest.approx(1)
    assert slopes.min() > -1e-3
    assert np.abs(slopes[weights > 0]).max() < 1e-3
    assert_close(average.predict()["estimate"], weights @ [model.predict()["estimate"] for model in models], 1e-6)


def test_jackknife_weights_are_stacking_with_one_row_left_out(frame):
    selection = jaxsel.compare(["y ~ x0", "y ~ x1", "y ~ x2 + f"], frame)
    jackknife = selection.average("jackknife")
    stacked = selection.average("stacking", cv=CV("loo"))
    pd.testing.assert_frame_equal(jackknife.weights, stacked.weights)
    assert len(jackknife.weights) > 1
    assert_close(jackknife.coefficients(), stacked.coefficients())


def test_a_pickled_result_holds_no_unused_column(frame):
    pickled = pickle.dumps(jaxsel.fit("y ~ x0", frame.assign(name="A. Patient")))
    assert b"Patient" not in pickled
    model = pickle.loads(pickled)
    with pytest.raises(jaxsel.JaxselError, match="as an array"):
        model.cross_validate(CV(groups="site"))
    assert model.cross_validate(CV(groups=frame["site"])).error > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: CV(1), "`folds` must be"),
        (lambda frame: CV("loo", repeats=2), "not random"),
        (lambda frame: CV(loss="squares"), "Did you mean 'squared'"),
        (lambda frame: jaxsel.dredge("y ~ x0", frame, criterion=CV(groups="sit")), "Did you mean 'site'"),
        (lambda frame: jaxsel.dredge("y ~ x0", frame, criterion=CV([1, 2])), "one label for each row"),
        (lambda frame: jaxsel.dredge("y ~ x0", frame, criterion=CV(loss="misclassification")), "binomial"),
        (lambda frame: jaxsel.dredge("y ~ x0", frame, criterion=CV()).average(), "stacking"),
        (lambda frame: jaxsel.dredge("y ~ x0", frame).one_standard_error(), "no standard error"),
    ],
)
def test_an_invalid_cv_request_raises_an_error_that_names_its_cause(call, message, frame):
    with pytest.raises(jaxsel.JaxselError, match=message):
        call(frame)


@pytest.mark.parametrize("folds", [5, "loo"])
@pytest.mark.parametrize("reduce", [np.mean, lambda losses: losses[:, None], lambda losses: np.tile(losses, 2)])
def test_a_loss_that_is_not_per_row_is_refused(frame, folds, reduce):
    cv = CV(folds, loss=lambda y, predicted: reduce((y - predicted) ** 2))
    with pytest.raises(jaxsel.JaxselError, match="one value for each row"):
        jaxsel.fit("y ~ x0", frame).cross_validate(cv)
    with pytest.raises(jaxsel.JaxselError, match="one value for each row"):
        jaxsel.dredge("y ~ x0", frame, criterion=cv)


def test_a_loss_in_jax_numpy_is_float64(frame):
    import jax.numpy as jnp

    model = jaxsel.fit("y ~ x0", frame.assign(y=frame["y"] + 1e7))
    actual = model.cross_validate(CV(2, loss=lambda y, predicted: jnp.subtract(y, predicted) ** 2))
    assert actual.error == pytest.approx(model.cross_validate(CV(2)).error, rel=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 5, "groups": "f"}, "`folds` is 5"),
        ({"folds": "fold", "blocked": True}, "`blocked`"),
        ({"blocked": "no"}, "True or False"),
        ({"folds": 2, "groups": "fold", "stratify": "f"}, "varies within a group"),
    ],
)
def test_a_cv_option_that_cannot_be_honoured_is_refused(frame, options, message):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit("y ~ x0", frame).cross_validate(CV(**options))
