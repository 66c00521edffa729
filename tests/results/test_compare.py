import pickle

import numpy as np
import pytest
from helpers import assert_close, by_model, total

import jaxsel
from jaxsel.datasets import load


@pytest.mark.parametrize(("family", "criterion"), [("gaussian", "BIC"), ("quasipoisson", "AICc"), ("gaussian", "Cp")])
def test_comparing_every_submodel_is_a_dredge(family, criterion):
    options = {"family": family, "criterion": criterion}
    dredged = jaxsel.dredge("Days ~ Eth * Age + Sex", quine := load("quine"), **options)
    compared = jaxsel.compare([model.formula for model in dredged][::-1], quine, **options)
    assert isinstance(compared, jaxsel.Selection)
    assert_close(by_model(compared, dredged.criterion), by_model(dredged, dredged.criterion), 1e-8)
    assert_close(compared.coefficients[dredged.coefficients.columns], dredged.coefficients, 1e-6)
    if criterion != "Cp":
        assert_close(compared.importance(), dredged.importance(), 1e-7)
        first, second = (models.subset(weight=0.99).average() for models in (compared, dredged))
        assert_close(
            first.coefficients("conditional", adjusted=True), second.coefficients("conditional", adjusted=True), 1e-6
        )
        assert_close(first.predict(quine), second.predict(quine), 1e-6)


def test_formulas_share_their_complete_rows_and_keep_their_names(air):
    selection = jaxsel.compare({"sun": "Ozone ~ Solar.R", "wind": "Ozone ~ Wind", "day": "Ozone ~ Wind + Day"}, air)
    assert (selection.n_obs, selection["wind"].n_obs) == (111, 111)
    assert selection.table["model"].tolist() == ["wind", "day", "sun"]
    evidence = selection.evidence()
    assert evidence["uninformative"].tolist() == [False, True, False]
    assert_close(evidence["evidence_ratio"], evidence["weight"][0] / evidence["weight"])
    assert "uninformative" in repr(pickle.loads(pickle.dumps(selection)))


def test_families_links_and_random_terms_can_differ():
    quine, formula = load("quine"), "Days ~ Eth"
    models = [
        jaxsel.fit(formula, quine, family="negative_binomial"),
        jaxsel.fit(formula + " + Sex", quine, family="negative_binomial", link="sqrt"),
        jaxsel.fit(formula + " + (1 | Age)", quine, family="negative_binomial"),
        jaxsel.fit(formula, quine.iloc[::-1], family="poisson"),
    ]
    selection = jaxsel.compare(models)
    assert_close(selection.table["AICc"], sorted(model.criteria["AICc"] for model in models))
    average, new = selection.average(), quine.head(3)
    assert_close(
        average.predict(new)["estimate"],
        selection.table["weight"].to_numpy() @ [m.predict(new)["estimate"] for m in selection],
    )
    assert (average.predict(new, interval="prediction")["upper"] > 40).all()
    with pytest.raises(jaxsel.JaxselError, match="links"):
        average.coefficients()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (("Ozone ~ Wind", {}), ("Ozone ~ Solar.R", {}), "different rows"),
        (("Ozone ~ Wind", {}), ("log(Ozone) ~ Wind", {}), "different responses"),
        (("Ozone ~ Wind", {}), ("Ozone ~ Wind", {"family": "poisson"}), "discrete"),
        (("Ozone ~ (1 | Month)", {"reml": True}), ("Ozone ~ Wind + (1 | Month)", {"reml": True}), "REML"),
    ],
)
def test_models_that_cannot_be_compared_are_refused(first, second, message, air):
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.compare([jaxsel.fit(formula, air, **options) for formula, options in (first, second)])


def test_reml_fits_with_the_same_fixed_effects_are_ranked():
    models = [jaxsel.fit(f"Reaction ~ Days + ({x} | Subject)", load("sleepstudy"), reml=True) for x in ("1", "Days")]
    assert jaxsel.compare(models).best.formula == models[1].formula


@pytest.mark.parametrize(
    "criterion", ["AICc", "Cp", "adjR2", "sigma", "PRESS", lambda loglik, df, n: 3 * df - 2 * loglik]
)
def test_a_short_table_and_the_best_of_each_size_come_from_all_models(criterion, table):
    formula = f"y ~ {total(8)} + f"
    short, complete = (jaxsel.dredge(formula, table, criterion=criterion, keep=keep, extra="R2") for keep in (5, 512))
    listed = complete.subset(top=512)
    assert short.table["terms"].tolist() == listed.table["terms"].head(5).tolist()
    assert_close(short.table[short.criterion], listed.table[short.criterion].head(5))
    assert short.best_by_size()["terms"].equals(listed.best_by_size()["terms"])
    assert_close(short.best_by_size()["R2"], listed.best_by_size()["R2"])


def test_cp_press_and_a_users_column_follow_their_definitions(cement):
    selection = jaxsel.dredge(
        "y ~ .", cement, extra={"Cp": "Cp", "PRESS": "PRESS", "worst": lambda m: m.residuals().abs().max()}
    )
    best = selection.table.iloc[0]
    assert best["Cp"] == pytest.approx(2.678, abs=5e-4)  # Mallows's value for X1 + X2
    held_out_predictions = [jaxsel.fit("y ~ X1 + X2", cement.drop(i)).predict(cement).estimate[i] for i in cement.index]
    assert best["PRESS"] == pytest.approx(((cement.y - held_out_predictions) ** 2).sum())
    assert best["worst"] == selection.best.residuals().abs().max()


def test_the_plain_functions_reproduce_a_selection(cement):
    selection = jaxsel.dredge("y ~ .", cement)
    criteria = jaxsel.information_criterion(selection.table["loglik"], selection.table["df"], 13)
    assert_close(weights := jaxsel.akaike_weights(criteria), selection.table["weight"])
    se = [model.coefficients["se"].reindex(selection.coefficients.columns).tolist() for model in selection]
    assert_close(jaxsel.average_estimates(selection.coefficients, weights, se), selection.average().coefficients())
    assert np.isnan(jaxsel.information_criterion(-5, 4, 5))


def test_a_warning_of_unconverged_chains_points_at_the_caller(cement):
    with pytest.warns(jaxsel.JaxselWarning, match="not converged") as records:
        jaxsel.dredge("y ~ .", cement, search="sample", mc_error=1e-5, time_limit=1)
    assert records[0].filename == __file__
