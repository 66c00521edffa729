"""Each command gives the library's numbers. They run in this process; test_command_process.py uses subprocesses."""

import json
import sys

import pandas as pd
import pytest
from helpers import assert_close

import jaxsel
from jaxsel import cli

AIR_PATH = jaxsel.datasets.path("airquality")
CBPP_PATH = jaxsel.datasets.path("cbpp")
FORMULA = "Ozone ~ Solar.R + Wind * Temp"


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(jaxsel, "enable_disk_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.csv").write_text("Solar.R;Wind;Temp;se\n200;8,5;80;a\n100;;60;b\n")

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxsel", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


def test_rows_types_and_the_count_come_before_any_fitting(run_command):
    status, stdout, stderr = run_command("dredge", AIR_PATH, FORMULA + " + factor(Month)", "--max-hours", 0)
    assert status == 1
    assert len(stderr.splitlines()) == 1
    for line in "111 of 153 rows", "Wind     numbers from 2.3 to 20.7", "5 levels: 5, 6", "Candidate models: 20":
        assert line in stdout


def test_dredge_averages_a_subset_predicts_and_reports(run_command, air, tmp_path):
    files = ["-o", "all.xlsx", "--averages", "mean.csv", "--predictions", "out.csv", "--report", "page.html"]
    assert run_command("dredge", AIR_PATH, FORMULA, "--top", 3, "--predict", "new.csv", "--level", 0.9, *files)[0] == 0
    selection = jaxsel.dredge(FORMULA, air)
    average = selection.subset(top=3).average()
    sheets = pd.read_excel("all.xlsx", None, engine="openpyxl")
    assert list(sheets) == ["models", "importance", "full_average", "conditional_average", "predictions"]
    assert_close(sheets["models"]["AICc"], selection.table["AICc"])
    assert_close(pd.read_csv("mean.csv", index_col=0), average.coefficients())
    expected = average.predict("new.csv", level=0.9)
    assert_close(pd.read_csv("out.csv")[expected.columns], expected)
    assert pd.read_csv("out.csv")["se (given)"].tolist() == ["a", "b"]
    assert "We averaged the best 3 models" in (tmp_path / "page.html").read_text()


def test_compare_names_its_models_and_gives_them_the_same_rows(run_command, air, tmp_path):
    _, stdout, _ = run_command(
        "compare", AIR_PATH, "sun: Ozone ~ Solar.R", "Ozone ~ Wind:Temp", "--criterion", "BIC", "-o", "t.json"
    )
    expected = jaxsel.compare(["Ozone ~ Solar.R", "Ozone ~ Wind:Temp"], air, criterion="BIC").table
    exported = pd.DataFrame(json.loads((tmp_path / "t.json").read_text())["models"])
    assert "Using 111 of 153 rows" in stdout
    assert exported["model"].tolist() == ["Ozone ~ Wind:Temp", "sun"]
    assert_close(exported["BIC"], expected["BIC"])


def test_step_writes_its_path(run_command, air, tmp_path):
    options = ["--direction", "forward", "--criterion", "F", "--fixed", "Wind", "--report", "page.html"]
    assert run_command("step", AIR_PATH, FORMULA, *options, "-o", "path.csv")[0] == 0
    expected = jaxsel.step(FORMULA, air, direction="forward", criterion="F", fixed="Wind").path
    assert_close(pd.read_csv("path.csv")["p_value"], expected["p_value"])
    assert "stepwise selection (forward) by F tests" in (tmp_path / "page.html").read_text()


def test_fit_takes_a_family_and_predicts_for_groups(run_command):
    formula = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
    assert (
        run_command(
            "fit", CBPP_PATH, formula, "--family", "binomial", "--predict", CBPP_PATH, "--groups", "-o", "fit.xlsx"
        )[0]
        == 0
    )
    model = jaxsel.fit(formula, CBPP_PATH, family="binomial")
    sheets = pd.read_excel("fit.xlsx", None, engine="openpyxl")
    assert_close(sheets["coefficients"].set_index("coefficient"), model.coefficients)
    assert_close(sheets["predictions"]["estimate"], model.predict(groups=True)["estimate"])
    assert_close(sheets["variances"]["sd"], model.variance_components["sd"].to_numpy())


@pytest.mark.parametrize(("flags", "reml"), [([], None), (["--reml"], True), (["--no-reml"], False)])
def test_reml_options_reach_the_model(flags, reml, run_command):
    formula = "Ozone ~ Wind + (1 | Month)"
    assert repr(jaxsel.fit(formula, AIR_PATH, reml=reml)) in run_command("fit", AIR_PATH, formula, *flags)[1]


@pytest.mark.parametrize(("command", "option", "value"), [("step", "alpha", 0.1), ("fit", "seed", 1)])
def test_an_option_that_would_be_ignored_is_an_error(command, option, value, run_command):
    status, _, stderr = run_command(command, AIR_PATH, FORMULA, f"--{option}", value)
    assert status == 1
    assert option in stderr


def test_zero_inflation_reaches_the_model(run_command):
    _, stdout, _ = run_command(
        "fit", CBPP_PATH, "incidence ~ period", "--family", "poisson", "--zero-inflation", "~ size"
    )
    assert "zi_size" in stdout


def test_a_scheduler_and_a_checkpoint_give_the_same_table(run_command, air, tmp_path):
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        options = ["--scheduler", cluster.scheduler_address, "--checkpoint", "state"]
        assert run_command("dredge", AIR_PATH, FORMULA, *options, "-o", "table.csv")[0] == 0
    assert_close(pd.read_csv("table.csv")["AICc"], jaxsel.dredge(FORMULA, air).table["AICc"])
    assert (tmp_path / "state").exists()


def test_info_names_the_platform(run_command):
    assert "Platform: " in run_command("info")[1]


def test_a_failure_after_the_search_keeps_its_table(run_command):
    status, stdout, stderr = run_command(
        "dredge", AIR_PATH, FORMULA, "--criterion", "Cp", "--delta", 2, "-o", "table.csv"
    )
    assert status == 1
    assert "ranked by Cp" in stdout
    assert "Error: Cp" in stderr
    assert len(pd.read_csv("table.csv")) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--famly poisson", "--family"),
        ("--family posson", "Did you mean 'poisson'"),
        ("--family binomial", "lies from 0 to 1"),
        ("--criterion AICx", "Did you mean"),
        ("--max-terms few", "--max-terms"),
        ("--fixed Wnd", "Did you mean 'Wind'"),
        ("--requires Wind", "both sides"),
        ("--folds 5", "--criterion CV"),
        ("-o table.doc", ".xlsx"),
        ("--report page.pdf", ".html"),
        ("--predictions out.csv", "need --predict"),
        ("--predict new.csv --interval wide", "Unknown interval"),
        (f"--predict {CBPP_PATH}", "in the new data"),
        ("--predict new.csv --predictions new.csv", "overwrite"),
        ("--predict new.csv --checkpoint new.csv", "overwrite"),
        ("-o a.csv --averages ./a.csv", "overwrite"),
    ],
)
def test_an_invalid_option_gives_a_one_line_error_before_any_fitting(options, message, run_command):
    status, stdout, stderr = run_command(
        "dredge", AIR_PATH, FORMULA, *options.split(maxsplit=1 if str(CBPP_PATH) in options else -1)
    )
    assert status > 0
    assert stdout == ""
    assert len(stderr.splitlines()) == 1
    assert message in stderr


@pytest.mark.parametrize("command", ["dredge", "step", "fit"])
def test_the_bootstrap_and_cross_validation_repeat_the_analysis_of_the_command(command, run_command, air, tmp_path):
    options = ["--bootstrap", 20, "--bootstrap-method", "residual", "--cross-validate", "--folds", 4, "--seed", 3]
    assert run_command(command, AIR_PATH, FORMULA, *options, "-o", "all.json")[0] == 0
    result = getattr(jaxsel, command)(FORMULA, air)
    exported = json.loads((tmp_path / "all.json").read_text())
    expected = result.bootstrap(20, 3, method="residual").coefficients
    assert_close(pd.DataFrame(exported["bootstrap_coefficients"]).set_index("coefficient"), expected)
    assert exported["cross_validation"][0]["error"] == result.cross_validate(jaxsel.CV(4, seed=3)).error


def test_models_ranked_by_cv_are_averaged_by_stacking(run_command, air):
    options = ["--criterion", "cv", "--fold-groups", "Month", "--folds", "loo", "--weighting", "stacking"]
    assert run_command("dredge", AIR_PATH, FORMULA, *options, "--averages", "mean.csv", "--report", "page.html")[0] == 0
    expected = jaxsel.dredge(FORMULA, air, criterion=jaxsel.CV("loo", "Month")).average("stacking")
    assert_close(pd.read_csv("mean.csv", index_col=0), expected.coefficients())
