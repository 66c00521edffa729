"""The `jaxsel` command. Its modules import pandas and the solvers only once a command runs."""

import sys
import warnings
from typing import Any, NoReturn

import typer

from jaxsel.cli.commands import app
from jaxsel.errors import JaxselError

_FAILURE_EXIT_STATUS = 1
_USAGE_EXIT_STATUS = 2


def main() -> None:
    """Run the command in `sys.argv`, and report each warning and expected error as one line on standard error."""
    warnings.showwarning = _show_warning
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="jaxsel", standalone_mode=False))
    except typer.TyperException as error:
        _exit_with_error(f"{error.format_message()} (See --help.)", _USAGE_EXIT_STATUS)
    except (JaxselError, OSError) as error:
        _exit_with_error(error)
    except MemoryError:
        _exit_with_error("There is not enough memory for this analysis. Use fewer rows, terms or --keep.")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _print_diagnostic("Warning", message)


def _exit_with_error(message: object, exit_status: int = _FAILURE_EXIT_STATUS) -> NoReturn:
    _print_diagnostic("Error", message)
    sys.exit(exit_status)


def _print_diagnostic(severity: str, message: object) -> None:
    """Print `message` without control characters, so that a name from a file cannot break the line."""
    # `jaxsel.output.text.formatting.replace_unprintable` would import pandas for a usage error.
    line = "".join(character if character.isprintable() else " " for character in str(message))
    print(f"{severity}: {line}", file=sys.stderr)
