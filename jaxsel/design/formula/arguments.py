"""Match a call's arguments to a function's parameters by R's rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxsel.design.formula.syntax import Call

DOTS = "..."


@dataclass(frozen=True)
class Function:
    """A formula function: its implementation, and the parameters of the R function in R's order.

    A parameter in `signature` that `compute` lacks is refused by name. R's `na.rm` is Python's `na_rm`, and the
    arguments that match `...` are positional. If `is_stateful`, `compute` also takes the keyword `state`, a dictionary
    that it fills on the fitted rows and reads on new data. `accepts_name` says which names `...` may hold.
    """

    compute: Callable
    signature: str
    is_stateful: bool = False
    accepts_name: Callable[[str], bool] = lambda name: False

    @cached_property
    def implemented(self) -> dict[str, bool]:
        """Map each parameter that `compute` implements, under its R name, to whether it is required."""
        return {
            DOTS if parameter.kind == parameter.VAR_POSITIONAL else name.replace("_", "."): (
                parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL
            )
            for name, parameter in inspect.signature(self.compute).parameters.items()
            if name != "state"
        }


def match_arguments(function: Function, call: Call) -> list[str]:
    """Return the parameter of each argument of `call`: by exact name, then by unique prefix, then by position.

    Raises `TypeError` for an argument that `function` does not implement, and for a missing one.
    """
    parameters = function.signature.split()
    keywords = call.keywords or (None,) * len(call.arguments)
    named = _match_keywords(parameters, keywords)
    unmatched = iter([name for name in _get_leading(parameters) if name not in named])
    matches = [match or (DOTS if keyword else next(unmatched, DOTS)) for match, keyword in zip(named, keywords)]
    supported = ", ".join(f"`{name}`" for name in parameters if name in function.implemented)
    for match, keyword in zip(matches, keywords):
        if match == DOTS and keyword and not function.accepts_name(keyword):
            raise TypeError(f"the argument `{keyword}` is not supported. Its parameters are {supported}")
        if match not in function.implemented:
            cause = "it has too many arguments" if match == DOTS else f"the argument `{match}` is not supported"
            raise TypeError(f"{cause}. Its parameters are {supported}")
    for name, is_required in function.implemented.items():
        if is_required and name not in matches:
            raise TypeError(f"the argument `{name}` is missing")
    return matches


def _get_leading(parameters: list[str]) -> list[str]:
    """Return the parameters before `...`, which alone match by prefix or position."""
    return parameters[: parameters.index(DOTS)] if DOTS in parameters else parameters


def _match_keywords(parameters: list[str], keywords: Sequence[str | None]) -> list[str | None]:
    matches = [keyword if keyword in parameters else None for keyword in keywords]
    unmatched = [name for name in _get_leading(parameters) if name not in matches]
    for index, keyword in enumerate(keywords):
        if keyword and not matches[index]:
            candidates = [name for name in unmatched if name.startswith(keyword)]
            if len(candidates) > 1:
                raise TypeError(f"the argument `{keyword}` could be `{'` or `'.join(candidates)}`")
            matches[index] = candidates[0] if candidates else None
    for name in parameters:
        if matches.count(name) > 1:
            raise TypeError(f"the argument `{name}` is given more than once")
    return matches
