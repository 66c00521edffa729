"""Translate a statsmodels formula, in patsy's or formulaic's syntax, to R's."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxsel.data.rows import CompleteRows
from jaxsel.design.formula.coercion import to_numbers
from jaxsel.design.formula.evaluate import evaluate, find_columns
from jaxsel.design.formula.syntax import Call, Constant, Name, Node, format_node, parse
from jaxsel.design.formula.unsupported import check_functions
from jaxsel.design.formula.values import Factor, Value, format_level, to_factor
from jaxsel.errors import JaxselError

_R_FUNCTIONS = {
    **{"ceil": "ceiling", "minimum": "pmin", "maximum": "pmax", "where": "ifelse"},
    **{"absolute": "abs", "fabs": "abs", "around": "round"},
}
_R_KEYWORDS = {"decimals": "digits"}
_TREATMENT_CONTRASTS = ("Treatment", "contr.treatment")


@dataclass(frozen=True)
class Translator:
    """This translates the formula of one statsmodels model.

    Python's transforms use every row of `table`, R's in jaxsel only the `complete` ones. `uses_patsy` is false if
    formulaic built the model.
    """

    table: pd.DataFrame
    complete: np.ndarray
    uses_patsy: bool

    def translate_formula(self, formula: str, responses: str | list[str]) -> str:
        """Return `formula` in R's syntax. Of two `responses`, statsmodels' columns, the first is the success."""
        root = parse(formula)
        assert isinstance(root, Call)
        response = self.translate_node(root.arguments[0])
        level_match = None if isinstance(responses, str) else re.search(r"\[(.*)\]$", responses[0])
        if isinstance(response, Call) and response.function == "+":
            response = _create_call("cbind", *response.arguments)
        elif level_match:
            success = {"True": "TRUE", "False": "FALSE"}.get(level_match[1], level_match[1])
            response = _create_call("I", _create_call("==", response, Constant(success)))
        right_side = root.arguments[-1]
        summands = []
        # A loop, since a long sum would exceed the recursion limit.
        while isinstance(right_side, Call) and right_side.function in ("+", "-") and len(right_side.arguments) == 2:
            summands.append(f" {right_side.function} {format_node(self.translate_node(right_side.arguments[1]))}")
            right_side = right_side.arguments[0]
        return f"{format_node(response)} ~ {format_node(self.translate_node(right_side))}{''.join(reversed(summands))}"

    def translate_node(self, node: Node) -> Node:
        """Return the R equivalent of the Python expression `node`."""
        if node in (Name("True"), Name("False")):
            return Constant(node == Name("True"))
        if node in (Name("np.pi"), Name("numpy.pi")):
            return Name("pi")
        if not isinstance(node, Call):
            return node
        function = re.sub(r"^arc", "a", re.sub(r"^(np|numpy)\.", "", node.function))
        arguments = tuple(map(self.translate_node, node.arguments))
        keywords = tuple(keyword and _R_KEYWORDS.get(keyword, keyword) for keyword in node.keywords)
        call = Call(_R_FUNCTIONS.get(function, function), arguments, keywords)
        match function, arguments:
            case "Q", (Constant(str(name)),):
                return Name(name)
            case "C", _:
                return self.translate_categorical(call)
            case "center" | "standardize" | "scale", _:
                return self.translate_scaling(call)
            case "power", (Name() as base, Constant() as exponent):
                return _create_call("I", _create_call("^", base, exponent))
        return call

    def translate_categorical(self, call: Call) -> Node:
        """Translate `C(x)` and `C(x, Treatment(reference))`."""
        arguments = _bind_arguments(call, ["data", "contrast" if self.uses_patsy else "contrasts"])
        variable = arguments.pop("data")
        factor = _create_call("factor", variable)
        match next(iter(arguments.values()), Name("Treatment")):
            case Name(name) | Call(name, ()) if name in _TREATMENT_CONTRASTS:
                return factor
            case Call(name, (reference,)) if name in _TREATMENT_CONTRASTS:
                return _create_call("relevel", factor, Constant(self.resolve_reference(variable, reference)))
        raise JaxselError(
            f"The contrasts of {format_node(call)} are not supported. Treatment contrasts give the same likelihoods."
        )

    def resolve_reference(self, variable: Node, reference: Node) -> str:
        """Return the label of a reference level. A number is a level if one equals it, or else an index from 0."""
        match reference:
            case Constant(str(text)):
                return text
            case Constant(value):
                number = float(value)
            case Call("-", (Constant(float(value)),)):
                number = -value
            case _:
                raise JaxselError(f"The reference level {format_node(reference)} is not supported. Write its value.")
        values = self.evaluate_variable(variable)
        levels = to_factor(values).levels
        if isinstance(variable, Name):
            distinct = self.table[variable.name].dropna().unique().tolist()
        else:
            distinct = list(levels) if isinstance(values, Factor) else np.unique(values).tolist()
        if number in distinct:
            return format_level(distinct[distinct.index(number)])
        if number not in range(-len(levels), len(levels)):
            raise JaxselError(f"The reference {format_node(reference)} is not a level of {format_node(variable)}.")
        return levels[int(number)]

    def translate_scaling(self, call: Call) -> Node:
        """Translate `center`, `standardize` and `scale`, writing out each constant that R would compute otherwise."""
        is_formulaic_scale = call.function == "scale" and not self.uses_patsy
        scale_parameter = "scale" if is_formulaic_scale else "rescale"
        arguments = _bind_arguments(call, ["data" if is_formulaic_scale else "x", "center", scale_parameter, "ddof"])
        variable = arguments["data" if is_formulaic_scale else "x"]
        is_centered = _read_option(arguments, "center", default=True, expected_type=bool)
        is_rescaled = _read_option(arguments, scale_parameter, default=call.function != "center", expected_type=bool)
        ddof = _read_option(arguments, "ddof", default=float(is_formulaic_scale), expected_type=float)
        values = to_numbers(self.evaluate_variable(variable))
        if values.ndim != 1:
            raise JaxselError(f"Scaling several columns, as in {format_node(call)}, is not supported.")
        uses_same_rows = len(values) == self.complete.sum()
        options: dict[str, Node] = {}
        if not is_centered:
            options["center"] = Constant(False)
        elif not uses_same_rows:
            options["center"] = Constant(float(values.mean()))
        if not is_rescaled:
            options["scale"] = Constant(False)
        elif not (uses_same_rows and is_centered and ddof == 1):
            # Without centring, patsy divides by the standard deviation and formulaic by the root mean square.
            deviations = values - values.mean() if is_centered or self.uses_patsy else values
            options["scale"] = Constant(float(np.sqrt(deviations @ deviations / (len(values) - ddof))))
        return Call("scale", (variable, *options.values()), (None, *options))

    def evaluate_variable(self, variable: Node) -> Value:
        check_functions(variable)
        rows = CompleteRows(self.table, find_columns([variable], self.table.columns))
        return evaluate(variable, rows, {})


def _create_call(function: str, *arguments: Node) -> Call:
    return Call(function, arguments, (None,) * len(arguments))


def _bind_arguments(call: Call, parameters: list[str]) -> dict[str, Node]:
    """Match the arguments of `call` to `parameters` by Python's rules."""
    arguments = {}
    for index, (keyword, argument) in enumerate(zip(call.keywords, call.arguments)):
        name = keyword or (parameters[index] if index < len(parameters) else format_node(argument))
        if name not in parameters:
            raise JaxselError(f"The argument `{name}` of {format_node(call)} is not supported.")
        arguments[name] = argument
    return arguments


def _read_option(arguments: dict[str, Node], parameter: str, default: float, expected_type: type) -> float:
    option = arguments.get(parameter, Constant(default))
    if not (isinstance(option, Constant) and isinstance(option.value, expected_type)):
        raise JaxselError(f"`{parameter}={format_node(option)}` is not supported.")
    return float(option.value)
