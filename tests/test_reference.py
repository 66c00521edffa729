"""Whole dredges against R's stored answers."""

import json

import pandas as pd
import pytest
from helpers import REFERENCE, assert_kernel_runs, by_model

import jaxsel

CASES = sorted(directory.name for directory in (REFERENCE / "cases").iterdir())
SHARE_OF_SE = {"linear": 1e-4, "glm": 1e-3, "lmm": 1e-2, "glmm": 2e-2, "extended": 2e-2}


def normalize_term(name):
    return ":".join(sorted(name.split(":")))


def check_case(name):
    directory = REFERENCE / "cases" / name
    case, expected = (json.loads((directory / f"{file}.json").read_text()) for file in ("case", "expected"))
    options = {name: case[name] for name in case.keys() - {"about", "source", "tier", "tolerance"}}
    selection = jaxsel.dredge(data=directory / "data.csv", **options)
    tolerance, share = case["tolerance"], SHARE_OF_SE[case["tier"]]

    assert (selection.n_obs, selection.n_models) == (expected["n_obs"], expected["n_models"])
    assert selection.table[case["criterion"]].is_monotonic_increasing
    models = pd.DataFrame(expected["models"]).rename(columns={"criterion": case["criterion"]})
    keys = ["+".join(sorted(map(normalize_term, terms))) for terms in models["terms"]]
    for column, factor in {"df": 0, "loglik": 1, case["criterion"]: 10, "weight": 10}.items():
        actual = by_model(selection, column)[keys].tolist()
        assert actual == pytest.approx(models[column].tolist(), abs=factor * tolerance, rel=0), column
    assert selection.importance().to_dict() == pytest.approx(expected["importance"], abs=10 * tolerance, rel=0)

    average = selection.average()
    for kind, coefficients in expected.get("average", {}).items():
        actual = average.coefficients(kind).rename(normalize_term)
        for name, stored_values in coefficients.items():
            scale = max(stored_values["se"], 1e-3 * expected["average"]["conditional"][name]["se"])
            assert actual.loc[normalize_term(name), ["estimate", "se"]].to_dict() == pytest.approx(
                stored_values, abs=share * scale, rel=0
            )
    predicted, stored_values = average.predict().head(5), expected["predictions"]
    for i, value in enumerate(stored_values["response"]):
        allowed = max(
            share * stored_values["se"][i] if "se" in stored_values else 1e-3 * abs(value), 1e-9 * abs(value), 1e-7
        )
        assert predicted["estimate"].iloc[i] == pytest.approx(value, abs=allowed, rel=0)
        if "se" in stored_values and "average" in expected:
            assert predicted["se"].iloc[i] == pytest.approx(stored_values["se"][i], abs=allowed, rel=0)


@pytest.mark.parametrize("name", CASES)
def test_dredge_gives_rs_answers(name):
    check_case(name)


@pytest.mark.parametrize(
    "name",
    [
        "linear-large-uscrime",
        "linear-many-levels-cars93",
        "glm-logit-pima",
        "glm-negbin-quine",
        "glm-separation-birthwt",
        "glm-gamma-inverse-poisons",
        "glm-huge-counts-states",
        "lmm-two-way-nlschools",
        "lmm-intercept-orthodont",
        "lmm-slope-sleepstudy",
    ],
)
def test_compiled_kernels_give_rs_answers(name, compiled):
    with assert_kernel_runs():
        check_case(name)
