"""The terms of zero inflation. Those in a formula's `zi()` are selectable, and those of `zero_inflation` are fixed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxsel.design.coding import INTERCEPT_BLOCK, NO_TERM, Coding, ColumnBlock, build_coding
from jaxsel.design.formula.syntax import Call, Node, format_node
from jaxsel.design.formula.terms import Formula, Term, read_formula
from jaxsel.errors import JaxselError

_PREDICTOR_NAME = "zi"
_PREDICTOR_INDEX = 1


@dataclass(frozen=True, kw_only=True)
class InflatedFormula(Formula):
    """A formula whose `terms` are the mean's, then inflation's selectable ones, with qualified names such as `zi(x)`.

    Attributes:
        inflation: Inflation's fixed and selectable terms, with unqualified names.
        mean_term_count: The number of `terms` that belong to the mean.
    """

    inflation: Formula
    mean_term_count: int

    @property
    def fixed_inflation_terms(self) -> list[Term]:
        """The terms of `inflation` that every model has."""
        return [term for term in self.inflation.terms if _qualify_term(term) not in self.terms]

    def format_fixed_inflation(self) -> str:
        """Return the value of the `zero_inflation` option that gives `fixed_inflation_terms`."""
        return "~ " + self.inflation.format_right_side(map(self.inflation.terms.index, self.fixed_inflation_terms))

    def list_variables(self, terms: Iterable[int] | None = None) -> list[str]:
        """Return the variables of the terms with the indices `terms`, and those of the fixed inflation terms."""
        fixed_variables = [name for term in self.fixed_inflation_terms for name in _qualify_term(term)]
        return list(dict.fromkeys([*super().list_variables(terms), *fixed_variables]))

    def format_right_side(self, terms: Iterable[int] | None = None) -> str:
        """Return the right side of the model with the indices `terms`, with all its inflation terms in one `zi()`."""
        indices = range(len(self.terms)) if terms is None else list(terms)
        model_terms = {*map(_qualify_term, self.fixed_inflation_terms), *(self.terms[index] for index in indices)}
        mean_side = super().format_right_side(index for index in indices if index < self.mean_term_count)
        inflation_side = self.inflation.format_right_side(
            index for index, term in enumerate(self.inflation.terms) if _qualify_term(term) in model_terms
        )
        return f"{mean_side} + {_PREDICTOR_NAME}({inflation_side})"


def _qualify_variable(name: str) -> str:
    return f"{_PREDICTOR_NAME}({name})"


def _qualify_term(term: Term) -> Term:
    return tuple(map(_qualify_variable, term))


def _is_inflation_call(node: Node) -> bool:
    return isinstance(node, Call) and node.function == _PREDICTOR_NAME


def expand_inflation(formula: Formula, zero_inflation: object) -> Formula:
    """Return `formula` with its `zi()` terms expanded, and with the fixed terms of the option `zero_inflation`."""
    mean_terms = tuple(
        term for term in formula.terms if not any(_is_inflation_call(formula.variables[name]) for name in term)
    )
    if zero_inflation is None and mean_terms == formula.terms:
        return formula
    mean_variables = {name: node for name, node in formula.variables.items() if not _is_inflation_call(node)}
    mean_formula = replace(formula, terms=mean_terms, variables=mean_variables)

    fixed_sides = _read_option(zero_inflation)
    selectable_sides = [_format_call_arguments(formula, term) for term in formula.terms if term not in mean_terms]
    inflation = _read_inflation_formula([*fixed_sides, *selectable_sides], mean_formula)
    if not (inflation.terms or inflation.intercept):
        return mean_formula

    # The margins of a fixed term are fixed too.
    fixed_terms = [set(term) for term in _read_inflation_formula(fixed_sides, mean_formula).terms]
    selectable_terms = tuple(
        _qualify_term(term) for term in inflation.terms if not any(set(term) <= fixed for fixed in fixed_terms)
    )
    inflation_variables = {_qualify_variable(name): inflation.variables[name] for name in inflation.list_variables()}
    return InflatedFormula(
        response=formula.response,
        intercept=formula.intercept,
        terms=mean_terms + selectable_terms,
        offsets=formula.offsets,
        variables=mean_variables | inflation_variables,
        random=formula.random,
        inflation=inflation,
        mean_term_count=len(mean_terms),
    )


def _read_option(zero_inflation: object) -> list[str]:
    """Return a list with the right side of the formula `zero_inflation`, or an empty list if it is None."""
    if zero_inflation is None:
        return []
    if not isinstance(zero_inflation, str) or not zero_inflation.strip().startswith("~"):
        raise JaxselError(
            f"`zero_inflation` takes a formula with no response, such as '~ 1' or '~ x + z', not {zero_inflation!r}."
        )
    return [zero_inflation.strip().removeprefix("~")]


def _format_call_arguments(formula: Formula, term: Term) -> str:
    """Return the text of `term` without its `zi()` calls, so that `zi(a):zi(b)` is equivalent to `zi(a:b)`."""
    arguments = []
    for name in term:
        node = formula.variables[name]
        if not (isinstance(node, Call) and _is_inflation_call(node) and len(node.arguments) == 1):
            raise JaxselError(f"Cannot read {':'.join(term)}. Inflation's terms go inside one zi(), as in zi(a * b).")
        arguments.append(f"({format_node(node.arguments[0])})")
    return ":".join(arguments)


def _read_inflation_formula(right_sides: list[str], mean_formula: Formula) -> Formula:
    """Return the sum of `right_sides` as a formula. As in glmmTMB, a lone `.` means the terms of `mean_formula`."""

    def reject_dot(_: set[str]) -> list[str]:
        raise JaxselError("In zero inflation `.` stands for the mean's terms, and must be on its own.")

    expanded_sides = [
        " + ".join(["1", *mean_formula.labels]) if side.strip("() ") == "." else side for side in right_sides
    ]
    right_side = " + ".join(expanded_sides) or "1"
    inflation = read_formula(f"{format_node(mean_formula.response)} ~ {right_side}", reject_dot)
    if inflation.random or inflation.offsets:
        raise JaxselError("Zero inflation cannot have random terms or offsets. They belong in the mean's formula.")
    return inflation


def build_inflated_coding(formula: InflatedFormula, suffixes: Mapping[str, Sequence[str]], factors: set[str]) -> Coding:
    """Return the coding of `formula`, with each predictor coded separately. The arguments are `build_coding`'s."""
    mean_count = formula.mean_term_count
    mean_formula = Formula(
        response=formula.response,
        intercept=formula.intercept,
        terms=formula.terms[:mean_count],
        offsets=(),
        variables=formula.variables,
    )
    mean_coding = build_coding(mean_formula, suffixes, factors)
    inflation_blocks = _build_inflation_blocks(formula, suffixes, factors)
    if duplicates := set(mean_coding.names) & {name for block in inflation_blocks for name in block.names}:
        raise JaxselError(
            f"{duplicates.pop()} would name a coefficient of the mean and one of inflation. Rename the column."
        )

    # Block i must be term i, so inflation's selectable blocks precede the codings of the mean's submodels.
    selectable_blocks = [block for block in inflation_blocks if block.term != NO_TERM]
    fixed_blocks = [block for block in inflation_blocks if block.term == NO_TERM]
    blocks = [*mean_coding.blocks[:mean_count], *selectable_blocks, *mean_coding.blocks[mean_count:], *fixed_blocks]
    switches = [
        replace(switch, block=switch.block + len(selectable_blocks) * (switch.block >= mean_count))
        for switch in mean_coding.switches
    ]
    return Coding(
        has_intercept=formula.intercept,
        term_count=len(formula.terms),
        blocks=blocks,
        switches=switches,
        predictor_names=(*mean_coding.predictor_names, _PREDICTOR_NAME),
    )


def _build_inflation_blocks(
    formula: InflatedFormula, suffixes: Mapping[str, Sequence[str]], factors: set[str]
) -> list[ColumnBlock]:
    """Return the blocks of inflation's intercept and terms, with qualified names and the term indices of `formula`."""
    inflation = formula.inflation
    variables = inflation.list_variables()
    coding = build_coding(
        inflation,
        suffixes={name: suffixes[_qualify_variable(name)] for name in variables},
        factors={name for name in variables if _qualify_variable(name) in factors},
    )
    if coding.switches and len(formula.terms) > formula.mean_term_count:
        raise JaxselError(
            f"The coding of zi({inflation.labels[coding.switches[0].term]}) would differ between models. "
            "Give inflation its intercept and its interactions' margins, or move its terms to `zero_inflation`."
        )
    blocks = coding.blocks[: coding.term_count]
    if inflation.intercept:
        blocks.insert(0, INTERCEPT_BLOCK)
    return [_qualify_block(block, formula) for block in blocks]


def _qualify_block(block: ColumnBlock, formula: InflatedFormula) -> ColumnBlock:
    """Convert a `block` of `formula.inflation` to a block of `formula`."""
    term = _qualify_term(block.variables)
    return ColumnBlock(
        term=formula.terms.index(term) if term in formula.terms else NO_TERM,
        all_level_factors=frozenset(map(_qualify_variable, block.all_level_factors)),
        names=tuple(f"{_PREDICTOR_NAME}_{name}" for name in block.names),
        variables=term,
        predictor=_PREDICTOR_INDEX,
    )
