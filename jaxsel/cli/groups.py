"""Let a typer command take a dataclass of options as one parameter."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with each dataclass parameter replaced by that dataclass's fields, for typer to inspect."""
    parameters = inspect.signature(command).parameters
    group_classes: dict[str, Any] = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def expanded_command(**arguments: Any) -> None:
        groups = {
            name: group_class(**{field.name: arguments.pop(field.name) for field in fields(group_class)})
            for name, group_class in group_classes.items()
        }
        command(**groups, **arguments)

    expanded_parameters: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        if name in group_classes:
            expanded_parameters += inspect.signature(group_classes[name]).parameters.values()
        else:
            expanded_parameters.append(parameter)
    keyword_parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in expanded_parameters]
    expanded_command.__signature__ = inspect.Signature(keyword_parameters)  # type: ignore[attr-defined]
    expanded_command.__annotations__ = {parameter.name: parameter.annotation for parameter in keyword_parameters}
    return expanded_command
