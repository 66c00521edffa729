"""The functions and operators that a formula may call. Nothing outside this table can run."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from jaxsel.design.formula import numeric, vectors
from jaxsel.design.formula.arguments import Function
from jaxsel.design.formula.coercion import align_numbers, to_numbers
from jaxsel.design.formula.values import Value


def _create_unary(compute: Callable) -> Function:
    return Function(lambda x: compute(to_numbers(x)), "x")


def _create_binary(compute: Callable) -> Function:
    return Function(lambda e1, e2: compute(*align_numbers(e1, e2)), "e1 e2")


def _create_signed(unary: Callable, binary: Callable) -> Function:
    def compute(e1: Value, e2: Value | None = None) -> np.ndarray:
        return unary(to_numbers(e1)) if e2 is None else binary(*align_numbers(e1, e2))

    return Function(compute, "e1 e2")


_NUMPY_NAMES = [
    *["log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sign", "floor", "trunc"],
    *["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"],
]
_BINARY_OPERATORS: dict[str, Callable] = {
    **{"*": operator.mul, "/": operator.truediv, "^": operator.pow, "%%": operator.mod, "%/%": operator.floordiv},
    **{"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    **{"&": np.logical_and, "|": np.logical_or},
}

FUNCTIONS: dict[str, Function] = {
    **{name: _create_binary(compute) for name, compute in _BINARY_OPERATORS.items()},
    "+": _create_signed(operator.pos, operator.add),
    "-": _create_signed(operator.neg, operator.sub),
    "!": _create_unary(np.logical_not),
    "==": Function(vectors.compare_equal, "e1 e2"),
    "!=": Function(vectors.compare_unequal, "e1 e2"),
    "%in%": Function(vectors.match_values, "x table"),
    ":": Function(vectors.create_sequence, "e1 e2"),
    "(": Function(lambda x: x, "x"),
    "I": Function(lambda x: x, "x"),
    "offset": Function(lambda object: object, "object"),
    "log": Function(numeric.compute_log, "x base"),
    **{name: _create_unary(getattr(np, name)) for name in _NUMPY_NAMES},
    "ceiling": _create_unary(np.ceil),
    "round": Function(numeric.round_decimal, "x digits"),
    "plogis": Function(numeric.compute_logistic_cdf, "q location scale lower.tail log.p"),
    "qlogis": Function(numeric.compute_logistic_quantile, "p location scale lower.tail log.p"),
    "pmin": Function(numeric.create_parallel_extreme(np.minimum), "... na.rm"),
    "pmax": Function(numeric.create_parallel_extreme(np.maximum), "... na.rm"),
    "min": Function(numeric.create_extreme(np.min), "... na.rm", is_stateful=True),
    "max": Function(numeric.create_extreme(np.max), "... na.rm", is_stateful=True),
    "mean": Function(numeric.compute_mean, "x trim na.rm", is_stateful=True),
    "median": Function(numeric.compute_median, "x na.rm", is_stateful=True),
    "sd": Function(numeric.compute_sd, "x na.rm", is_stateful=True),
    "scale": Function(numeric.scale_columns, "x center scale", is_stateful=True),
    "poly": Function(
        numeric.compute_polynomials, "x ... degree coefs raw simple", is_stateful=True, accepts_name="degree".startswith
    ),
    "c": Function(vectors.combine_values, "... recursive use.names", accepts_name=bool),
    "cbind": Function(vectors.bind_columns, "... deparse.level", accepts_name=bool),
    "ifelse": Function(vectors.select_values, "test yes no"),
    "factor": Function(vectors.create_factor, "x levels labels exclude ordered nmax", is_stateful=True),
    "as.factor": Function(vectors.convert_to_factor, "x"),
    "as.numeric": Function(vectors.convert_to_numeric, "x", is_stateful=True),
    "relevel": Function(vectors.set_reference_level, "x ref", is_stateful=True),
}
