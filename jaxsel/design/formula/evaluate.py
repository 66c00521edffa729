"""Evaluate a formula's variables on a table's rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxsel.data.rows import DATE_KINDS, CompleteRows, count_epoch_days
from jaxsel.design.formula.arguments import DOTS, match_arguments
from jaxsel.design.formula.coercion import TransformState
from jaxsel.design.formula.functions import FUNCTIONS
from jaxsel.design.formula.syntax import Call, Name, Node, find_names, format_node
from jaxsel.design.formula.values import Extent, Factor, Value, compute_extent, to_factor
from jaxsel.errors import JaxselError

TransformStates = dict[str, TransformState]  # by the label of each call

# These keys of `TransformStates` cannot be the label of a call.
_COLUMN_EXTENTS_KEY = "the columns"
_CATEGORY_EXTENTS_KEY = "the categories"
_CONSTANTS = {"pi": np.pi, "T": True, "F": False, "Inf": np.inf}
_MISSING_VALUES = ("NA", "NA_real_", "NA_integer_", "NA_character_", "NaN", "NULL")
_EQUALITY_TESTS = ("==", "!=", "%in%")
_ORDER_TESTS = ("<", ">", "<=", ">=")
_CATEGORICAL_FUNCTIONS = ("factor", "as.factor", "relevel", "as.numeric", *_EQUALITY_TESTS)
_DATE_LABEL = re.compile(r"\d{4}-\d\d-\d\d( (?!00:00:00$)\d\d:\d\d:\d\d.*)?")
_DATE_LITERAL = re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_MAX_REPORTED_COLUMNS = 4
_AGGREGATING_FUNCTIONS = ("mean", "median", "sd", "min", "max", "scale", "poly", "c", "%in%")


def find_columns(nodes: Iterable[Node], available: Collection[str]) -> list[str]:
    """Return the columns that `nodes` read. A column in `available` shadows the constant of the same name."""
    names = dict.fromkeys(name for node in nodes for name in find_names(node))
    return [name for name in names if name in available or name not in (*_CONSTANTS, *_MISSING_VALUES)]


def evaluate(node: Node, rows: CompleteRows, states: TransformStates, categorical: bool = False) -> Value:
    """Return the finite value of `node` for each of `rows`.

    Calls such as `scale(x)` store their constants in `states`, or reuse those that it holds. `categorical` disables the
    check for numbers stored as text.
    """
    evaluator = _Evaluator(root=node, rows=rows, states=states)
    with np.errstate(all="ignore"):
        value = evaluator.evaluate_node(node, np.ones(len(rows), bool), categorical)
    if np.shape(value.codes if isinstance(value, Factor) else value)[:1] != (len(rows),):
        raise JaxselError(f"{format_node(node)} does not give one value for each row.")
    if isinstance(value, np.ndarray) and value.dtype == bool and value.shape[1:] == (1,):
        return value.ravel()
    return value


def count_columns(node: Node, rows: CompleteRows, states: TransformStates) -> int:
    """Return the number of columns of `node`, a subexpression that may be constant or undefined in some `rows`."""
    evaluator = _Evaluator(root=node, rows=rows, states=states)
    with np.errstate(all="ignore"):
        value = evaluator.evaluate_node(node, required=np.zeros(len(rows), bool))
    return value.shape[1] if isinstance(value, np.ndarray) and value.ndim == 2 else 1


def get_extents(states: TransformStates) -> dict[str, Extent]:
    """Return the extent in the fitted rows of each column that `states` records."""
    return states.get(_COLUMN_EXTENTS_KEY, {}) | states.get(_CATEGORY_EXTENTS_KEY, {})


def _record_extent(states: TransformStates, name: str, value: Value, as_categories: bool) -> None:
    """Store the extent of column `name` on its first evaluation, which is on the fitted rows."""
    extents = states.setdefault(_CATEGORY_EXTENTS_KEY if as_categories else _COLUMN_EXTENTS_KEY, {})
    if name not in extents:
        extents[name] = compute_extent(value, as_categories)


def _check_date_format(labels: Iterable[str], pattern: re.Pattern[str]) -> None:
    for label in labels:
        if not pattern.fullmatch(label):
            raise TypeError(f"comparing dates with {label!r} is not supported. Write a date as '2020-01-31'")


def _parse_date_literals(text: Factor) -> np.ndarray:
    """Convert the year-first dates in `text` to days since 1970-01-01 UTC, the unit of date columns."""
    _check_date_format(text.levels, _DATE_LITERAL)
    dates = pd.to_datetime(pd.Series(text.levels), format="ISO8601", errors="coerce")
    if dates.hasnans:
        raise TypeError(f"{text.levels[int(np.argmax(dates.isna()))]!r} is not a valid date")
    return count_epoch_days(dates)[text.codes]


@dataclass(frozen=True)
class _Evaluator:
    """This evaluates the subexpressions of the variable `root`.

    A mask `required` marks the rows whose value reaches the result. A branch of `ifelse` may be undefined elsewhere.
    """

    root: Node
    rows: CompleteRows
    states: TransformStates

    def evaluate_node(
        self, node: Node, required: np.ndarray, categorical: bool = False, keep_integers: bool = False
    ) -> Value:
        value: Value
        if isinstance(node, Call):
            value = self.evaluate_call(node, required)
        elif isinstance(node, Name):
            value = self.evaluate_name(node.name, categorical, keep_integers)
        elif isinstance(node.value, str):
            value = to_factor(np.array([node.value], dtype=object))
        else:
            value = np.array(node.value)
        self.check_defined(value, node, required)
        return value

    def evaluate_name(self, name: str, categorical: bool, keep_integers: bool) -> Value:
        """Return the column or constant `name`. With `keep_integers`, integer codes stay exact numbers."""
        if name not in self.rows.columns:
            if name in _MISSING_VALUES:
                raise JaxselError(
                    f"{name} in {format_node(self.root)} is not supported. "
                    "Set missing values in the data, and omit an argument to use its default."
                )
            return np.array(_CONSTANTS[name])
        column = self.rows.get_column(name, categorical)
        value = column if isinstance(column, np.ndarray) else to_factor(column)
        _record_extent(self.states, name, value, categorical and isinstance(self.root, Call))
        if keep_integers and isinstance(value, Factor) and pd.api.types.infer_dtype(column) == "integer":
            return np.asarray(pd.to_numeric(column).to_numpy())
        return value

    def evaluate_call(self, call: Call, required: np.ndarray) -> Value:
        function = FUNCTIONS[call.function]
        try:
            parameters = match_arguments(function, call)
            arguments = self.evaluate_arguments(call, parameters, required)
            positional = [value for name, value in arguments if name == DOTS]
            named: dict = {name.replace(".", "_"): value for name, value in arguments if name != DOTS}
            if positional and "x" in named:
                positional.insert(0, named.pop("x"))
            if function.is_stateful:
                named["state"] = self.states.setdefault(format_node(call), {})
            result = function.compute(*positional, **named)
        except JaxselError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise JaxselError(f"Cannot compute {format_node(call)}: {error}.") from error
        return result if isinstance(result, Factor) else np.asarray(result)

    def evaluate_arguments(self, call: Call, parameters: list[str], required: np.ndarray) -> list[tuple[str, Value]]:
        """Return the value of each argument of `call`, paired with its entry in `parameters`."""
        if call.function == "ifelse":
            return self.evaluate_branches(dict(zip(parameters, call.arguments)), required)
        if call.function in _AGGREGATING_FUNCTIONS:
            required = np.ones_like(required)
        categorical = call.function in _CATEGORICAL_FUNCTIONS
        if call.function in ("as.numeric", *_EQUALITY_TESTS) and any(map(self.is_date_column, call.arguments)):
            categorical = self.has_date_text(call, required)
        keep_integers = call.function in (*_EQUALITY_TESTS, "relevel")
        values = [self.evaluate_node(argument, required, categorical, keep_integers) for argument in call.arguments]
        has_text_operand = call.function in _ORDER_TESTS and any(isinstance(value, Factor) for value in values)
        if has_text_operand and any(map(self.is_date_column, call.arguments)):
            values = [_parse_date_literals(value) if isinstance(value, Factor) else value for value in values]
        return list(zip(parameters, values))

    def is_date_column(self, node: Node) -> bool:
        if not (isinstance(node, Name) and node.name in self.rows.columns):
            return False
        return pd.api.types.infer_dtype(self.rows.get_column(node.name, categorical=True)) in DATE_KINDS

    def has_date_text(self, call: Call, required: np.ndarray) -> bool:
        """Return whether `call` compares a date column with text. Otherwise the dates count days, as in R."""
        other_operands = [
            self.evaluate_node(node, required) for node in call.arguments if not self.is_date_column(node)
        ]
        labels = [level for value in other_operands if isinstance(value, Factor) for level in value.levels]
        _check_date_format(labels, _DATE_LABEL)
        return bool(labels)

    def evaluate_branches(self, arguments: dict[str, Node], required: np.ndarray) -> list[tuple[str, Value]]:
        """Evaluate the `arguments` of `ifelse`, requiring each branch only in the rows that select it."""
        test = self.evaluate_node(arguments["test"], required)
        requires_yes = required
        requires_no = required
        if isinstance(test, np.ndarray) and test.shape[:1] == required.shape:
            condition = test.reshape(len(test), -1) != 0
            requires_yes = required & condition.any(axis=1)
            requires_no = required & ~condition.all(axis=1)
        yes = self.evaluate_node(arguments["yes"], requires_yes)
        no = self.evaluate_node(arguments["no"], requires_no)
        return [("test", test), ("yes", yes), ("no", no)]

    def check_defined(self, value: Value, node: Node, required: np.ndarray) -> None:
        """Raise `JaxselError` if `value` is not finite in a `required` row. A constant may be infinite."""
        is_invalid = value.codes < 0 if isinstance(value, Factor) else ~np.isfinite(value)
        if not is_invalid.any():
            return
        context = "" if node is self.root else f", in {format_node(self.root)},"
        columns = find_columns([node], self.rows.columns)
        if is_invalid.shape[:1] != required.shape or not (columns or node is self.root):
            if isinstance(value, Factor) or np.isnan(value).any():
                raise JaxselError(f"{format_node(node)}{context} is undefined.")
            return
        indices = np.argwhere((is_invalid.T & required).T)
        if not len(indices):
            return
        first_index = tuple(indices[0])
        description = (
            "not among its levels" if isinstance(value, Factor) else str(value[first_index]).replace("nan", "NaN")
        )
        inputs = ", ".join(
            f"{name} = {self.rows.cell(name, first_index[0])}" for name in columns[:_MAX_REPORTED_COLUMNS]
        )
        input_clause = "" if isinstance(node, Name) else f", where {inputs}"
        row_name = self.rows.format_row_name(first_index[0])
        raise JaxselError(f"{format_node(node)}{context} is {description} in {row_name}{input_clause}.")
