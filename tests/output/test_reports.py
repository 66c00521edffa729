"""A report is one self-contained page that states what was done."""

import base64
import re

import pytest
from helpers import assert_close
from output_helpers import SPECIAL_NAMES, ParsedPage

import jaxsel
from jaxsel.models.poisson import Poisson
from jaxsel.models.protocol import ModelDescription


def test_a_report_is_one_page_in_which_names_are_escaped(special_data, tmp_path):
    selection = jaxsel.dredge("y ~ .", special_data, fixed="f", max_terms=2)
    report_path = tmp_path / "report.html"
    selection.report(report_path, title=SPECIAL_NAMES[0])
    page = ParsedPage(report_path.read_text("utf-8"))
    images = [base64.b64decode(link.split(",")[1]).decode() for link in page.links if not link.startswith("#")]
    assert list(tmp_path.iterdir()) == [report_path]
    assert "script" not in page.tags
    assert len(images) == 6
    assert not any("<script" in image or re.search('href="(?!#|data:)', image) for image in images)
    assert {SPECIAL_NAMES[0], f"f{SPECIAL_NAMES[2]}", f"{selection.table['AICc'][0]:.2f}"} <= set(page.texts)
    methods = next(text for text in page.texts if text.startswith("We fitted"))
    for fact in "(3 in all)", "Every model included f.", "from 0 to 2 terms", "same 150 observations", "(AICc)":
        assert fact in methods


@pytest.mark.parametrize(
    ("analysis", "expected_text"),
    [
        (lambda data: jaxsel.dredge("y ~ x0 + f", data, criterion="adjR2"), "adjusted R"),
        (lambda data: jaxsel.dredge("y ~ 1", data), "no predictor"),
        (lambda data: jaxsel.fit("y ~ x0 + (1 | h)", data, reml=True), "restricted maximum likelihood"),
        (lambda data: jaxsel.dredge("I(w > 1) ~ w + x1", data, family="binomial"), "do not determine"),
        (lambda data: jaxsel.fit("y ~ x0 + x1", data[:4]), "Not shown: Diagnostic"),
        (
            lambda data: jaxsel.compare([jaxsel.fit("w ~ x0", data), jaxsel.fit("w ~ x1", data, family="gamma")]),
            "Not shown: These models have the identity and inverse links",
        ),
    ],
)
def test_a_report_states_what_it_cannot_show(analysis, expected_text, table, tmp_path):
    report_path = tmp_path / "report.html"
    analysis(table).report(report_path)
    assert expected_text in report_path.read_text("utf-8")


def test_a_bootstraps_frequencies_are_drawn_and_reported(selection, tmp_path):
    bootstrap = selection.bootstrap(50)
    for kind, expected in ("terms", bootstrap.term_frequency), ("models", bootstrap.model_frequency["frequency"]):
        assert_close([bar.get_width() for bar in bootstrap.plot(kind).patches], expected.to_numpy())
    report_path = tmp_path / "report.html"
    selection.report(report_path, bootstrap=bootstrap)
    assert "on 50 case bootstrap replicates" in report_path.read_text("utf-8")


@pytest.mark.parametrize(
    ("search", "expected_text"), [("bound", "kept 5 and proved them"), ("sample", "Monte Carlo estimates")]
)
def test_the_methods_say_when_not_every_model_was_fitted(search, expected_text, cement, tmp_path):
    report_path = tmp_path / "report.html"
    jaxsel.dredge("y ~ .", cement, search=search, keep=5, mc_error=0.05).report(report_path)
    assert expected_text in report_path.read_text("utf-8")
    assert "every admissible" not in report_path.read_text("utf-8")


@pytest.mark.parametrize("option", ["average", "bootstrap"])
def test_a_report_refuses_a_value_that_is_not_a_result(selection, option, tmp_path):
    with pytest.raises(jaxsel.JaxselError, match=f"`{option}` must be a result"):
        selection.report(tmp_path / "report.html", **{option: False})


def test_a_report_omits_the_footnote_of_the_printed_table(cement, tmp_path):
    selection = jaxsel.compare(["y ~ X1 + X2", "y ~ X1 + X2 + X3"], cement)
    report_path = tmp_path / "report.html"
    selection.report(report_path)
    assert "* This model adds one term" in repr(selection)
    assert "* This model adds one term" not in report_path.read_text("utf-8")


def test_a_new_family_is_described_in_its_own_phrases(air, tmp_path):
    class CustomCount(Poisson):
        name = "custom"

        def describe(self):
            return ModelDescription(distribution="custom count", overdispersion_remedy="family='other'")

    model = jaxsel.fit("Ozone ~ Wind", air, family=CustomCount)
    report_path = tmp_path / "report.html"
    model.report(report_path)
    page_text = " ".join(ParsedPage(report_path.read_text("utf-8")).texts)
    assert "GLM (custom count, log link)" in repr(model)
    assert "generalised linear model (custom count family, log link)" in page_text
    assert "Consider family='other'." in page_text
    assert "Not shown" not in page_text
