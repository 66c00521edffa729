"""Predictions of mixed models for known groups, new groups and the population."""

import pickle

import pandas as pd
import pytest
from helpers import assert_close

import jaxsel


@pytest.fixture
def sleepstudy():
    return jaxsel.datasets.load("sleepstudy")


def test_group_effects_apply_only_on_request_and_to_known_groups(sleepstudy):
    selection = jaxsel.dredge("Reaction ~ Days + I(Days^2) + (Days | Subject)", sleepstudy)
    selection = pickle.loads(pickle.dumps(selection))
    new_data = pd.DataFrame({"Days": [4, 4], "Subject": [308.0, 1.0]})  # a known subject and a new one
    average = selection.average()
    population_means = average.predict(new_data[["Days"]])["estimate"]
    group_means = average.predict(new_data, groups=True)["estimate"]
    ml_models = [jaxsel.fit(model.formula, sleepstudy, reml=False) for model in selection]  # averages are by ML
    group_effects = [model.random_effects["Subject"].loc["308"] @ [1, 4] for model in ml_models]
    assert_close(group_means - population_means, [selection.table["weight"] @ group_effects, 0], 1e-6, 1e-6)


def test_prediction_interval_for_a_new_group_includes_the_variance_between_groups(sleepstudy):
    model = jaxsel.fit("Reaction ~ Days + (1 | Subject)", sleepstudy)
    new_data = {"Days": [3], "Subject": [308]}
    between_variance, residual_variance = model.variance_components["variance"]

    def predict_variance(**options):
        return model.predict(new_data, **options)["se"] ** 2

    assert_close(predict_variance(interval="prediction"), predict_variance() + residual_variance + between_variance)
    assert_close(
        predict_variance(interval="prediction", groups=True), predict_variance(groups=True) + residual_variance
    )
