"""The manual keeps up with the product."""

import re
import runpy
from pathlib import Path

import pytest
import typer

from jaxsel.cli import app

ROOT = Path(__file__).parents[1]


def test_the_api_reference_is_that_of_the_docstrings():
    script = runpy.run_path(str(ROOT / "docs" / "api.py"))
    assert script["page"]() == script["PAGE"].read_text("utf-8"), "Run `python docs/api.py`."


def test_the_commands_page_names_their_options_and_no_others():
    commands = typer.main.get_command(app).commands.values()
    names = (name for command in commands for parameter in command.params for name in parameter.opts)
    options = {name for name in names if name.startswith("--")}
    assert set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs" / "command.md").read_text("utf-8"))) == options | {"--help"}


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_pictures_and_no_warning(notebook):
    text = notebook.read_text("utf-8")
    assert '"image/png"' in text
    assert not re.search(r'"stderr"|"execution_count": null|site-packages', text)


def test_the_examples_with_other_libraries_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ecosystem.md").read_text("utf-8"), re.S):
        exec(example, names)
    assert names["selection"].n_models == 10


def test_the_example_model_class_fits():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.S)
    names = {}
    exec(example, names)
    assert names["selection"].best.terms == ("Solar.R", "Wind", "Temp")
