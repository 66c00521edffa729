"""R's term algebra: expand a formula into its response, terms and offsets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from jaxsel.design.formula.numeric import MAX_DEGREE
from jaxsel.design.formula.syntax import Call, Constant, Name, Node, find_names, format_node, is_operator, parse, walk
from jaxsel.design.formula.unsupported import check_functions
from jaxsel.errors import JaxselError, create_unknown_name_error

MAX_TERMS = 2_000
MAX_RANDOM_TERMS = 50
MAX_GENERATED_COLUMNS = 2_500  # by poly() and cbind()
MAX_EXPANSION_STEPS = 2_000_000  # a step is one product of two terms, including duplicates
_STEPS_PER_DOT_COLUMN = 10  # the cost of labelling one column of `.`

Term = tuple[str, ...]  # the labels of the variables that it multiplies
_Terms = list[frozenset[str]]
# Maps the columns of the response and of the groupings to the columns that `.` stands for.
DotResolver = Callable[[set[str]], Sequence[str]]


@dataclass(frozen=True)
class RandomTerm:
    """This is one random-effects term, such as `(x | g)`."""

    effects: "Formula"  # its response is unused
    group: dict[str, Node]  # the variables whose combinations are its groups
    is_correlated: bool

    @property
    def group_label(self) -> str:
        return ":".join(self.group)

    @property
    def label(self) -> str:
        return f"({self.effects.format_right_side()} {'|' if self.is_correlated else '||'} {self.group_label})"


@dataclass(frozen=True)
class Formula:
    """This is an expanded formula. `variables` maps each variable's label to its expression."""

    response: Node
    intercept: bool
    terms: tuple[Term, ...]
    offsets: tuple[Call, ...]
    variables: dict[str, Node]
    random: tuple[RandomTerm, ...] = ()

    def list_variables(self, terms: Iterable[int] | None = None) -> list[str]:
        """Return the variables of the terms with the indices `terms`, by default of all terms."""
        return list(dict.fromkeys(name for term in self._select_terms(terms) for name in term))

    def _select_terms(self, indices: Iterable[int] | None) -> Sequence[Term]:
        return self.terms if indices is None else [self.terms[index] for index in indices]

    @property
    def labels(self) -> list[str]:
        return [":".join(term) for term in self.terms]

    def format_text(self, terms: Iterable[int] | None = None) -> str:
        """Return the formula of the model with the indices `terms`, by default the global model."""
        return f"{format_node(self.response)} ~ {self.format_right_side(terms)}"

    def format_right_side(self, terms: Iterable[int] | None = None) -> str:
        """Return the right side of the model with the indices `terms`, by default the global model."""
        parts = [":".join(term) for term in self._select_terms(terms)]
        if not self.intercept:
            parts.insert(0, "0")
        elif not parts:
            parts.append("1")
        parts.extend(format_node(offset) for offset in self.offsets)
        parts.extend(term.label for term in self.random)
        return " + ".join(parts)

    def find_terms(self, text: object, option: str) -> list[int]:
        """Return the indices of the terms in `text`, ignoring spacing and the order within an interaction."""
        if not isinstance(text, str):
            raise JaxselError(f"`{option}` takes the names of terms, not {text!r}.")
        term_indices = {frozenset(term): index for index, term in enumerate(self.terms)}
        column_term = frozenset([format_node(Name(text))])  # a column's name needs no backticks here
        if column_term in term_indices:
            return [term_indices[column_term]]
        terms = _Expander(list).expand(parse(text.strip().removeprefix("~")))
        if not all(term in term_indices for term in terms):
            raise create_unknown_name_error("term", text, self.labels, f" in `{option}`")
        return [term_indices[term] for term in terms]


class _Expander:
    """This expands a right side to terms, and collects its intercept, variables, offsets and random terms.

    The expander of a random term counts its steps towards the limit of its `parent`.
    """

    def __init__(self, list_dot_columns: Callable[[], Sequence[str]], parent: "_Expander | None" = None) -> None:
        self.list_dot_columns = cache(list_dot_columns)
        self.step_count = 0
        self.root: _Expander = parent.root if parent else self
        self.has_intercept = True
        self.variables: dict[str, Node] = {}
        self.offsets: dict[str, Call] = {}
        self.random: dict[str, RandomTerm] = {}

    def build_formula(self, response: Node, right_side: Node) -> Formula:
        """Expand `right_side`. As in R, terms sort by degree, and their variables by first appearance."""
        terms = sorted(self.expand(right_side), key=len)
        variable_indices = {name: index for index, name in enumerate(self.variables)}
        return Formula(
            response=response,
            intercept=self.has_intercept,
            terms=tuple(tuple(sorted(term, key=variable_indices.__getitem__)) for term in terms),
            offsets=tuple(self.offsets.values()),
            variables=self.variables,
            random=tuple(self.random.values()),
        )

    def add_random_terms(self, bar_call: Call) -> None:
        """Register one random term for each grouping of `bar_call`, such as `x | a/b`."""
        effects, groups = (_Expander(list, self).build_formula(bar_call, side) for side in bar_call.arguments)
        if effects.random or groups.random or effects.offsets or groups.offsets or not groups.terms:
            raise JaxselError(
                f"Cannot read the random term ({format_node(bar_call)}). It should look like (1 | g) or (x | a/b)."
            )
        for group in groups.terms:
            variables = {name: groups.variables[name] for name in group}
            term = RandomTerm(effects=effects, group=variables, is_correlated=bar_call.function == "|")
            effects_label = term.label.split(" |")[0]
            self.random[f"{effects_label} {sorted(group)}"] = term  # a:b and b:a are one grouping
        if len(self.random) > MAX_RANDOM_TERMS:
            raise JaxselError(f"The formula has more than {MAX_RANDOM_TERMS} random terms, which is the limit.")

    def count_steps(self, step_count: int) -> None:
        """Add `step_count` to the bounded total, since a short formula with few terms can be slow to expand."""
        self.root.step_count += step_count
        if self.root.step_count > MAX_EXPANSION_STEPS:
            raise JaxselError(
                f"Expanding the formula takes more than {MAX_EXPANSION_STEPS:,} steps, which is the limit."
            )

    def apply_operator(self, operator: str, left: _Terms, right: _Terms) -> _Terms:
        """Return the terms of `left` `operator` `right`. A sum may hold duplicates until its chain ends."""
        terms = _OPERATORS[operator](left, right)
        if operator == "+" and len(terms) <= MAX_TERMS:
            return terms
        self.count_steps(len(left) * len(right) if operator in "*:" else len(terms))
        return _deduplicate(terms)

    def expand_power(self, base: _Terms, exponent: int) -> _Terms:
        """Return the interactions of up to `exponent` of the terms `base`."""
        terms = base
        for _ in range(min(exponent, len(base)) - 1):
            terms = self.apply_operator(":", base, terms)
        return terms

    def expand(self, node: Node, is_added: bool = True) -> _Terms:
        """Return the terms of `node`. `is_added` is false under an odd number of minus signs."""
        match node:
            case Constant(float(value)) if value in (0, 1):
                self.has_intercept = bool(value) == is_added
                return []
            case Name("."):
                self.count_steps(_STEPS_PER_DOT_COLUMN * len(self.list_dot_columns()))
                return _deduplicate(self.add_variable(Name(name)) for name in self.list_dot_columns())
            case Call("(", (Call("|" | "||") as bar_call,)) if is_added:
                self.add_random_terms(bar_call)
                return []
            case Call("(", (inner,)) | Call("+", (inner,)):
                return self.expand(inner, is_added)
            case Call("-", (inner,)):
                self.expand(inner, not is_added)
                return []
            case Call("^", (base, Constant(float(exponent)))) if exponent >= 1 and exponent.is_integer():
                return self.expand_power(self.expand(base, is_added), int(exponent))
            case Call("+" | "-" | "*" | ":" | "/" | "%in%", (_, _)):
                return self.expand_chain(node, is_added)
            case Call("offset", (_,)):
                if not is_added:
                    raise JaxselError(
                        f"Subtracting {format_node(node)} is not supported. Negate its argument, or delete it."
                    )
                self.offsets[format_node(node)] = node
                return []
            case Call("|" | "||"):
                raise JaxselError(
                    f"A random term is added in its own parentheses, as in y ~ x + (1 | g), not {format_node(node)}."
                )
        if isinstance(node, Constant) or is_operator(node):
            raise JaxselError(
                f"{format_node(node)} is not a term. Put arithmetic inside I(), "
                "and a column name with symbols in `backticks`."
            )
        return [self.add_variable(node)]

    def expand_chain(self, node: Node, is_added: bool) -> _Terms:
        """Expand the left-nested binary operations of `node` iteratively, as a sum may have thousands of terms."""
        operations = []
        while isinstance(node, Call) and node.function in _OPERATORS and len(node.arguments) == 2:
            operations.append(node)
            node = node.arguments[0]
        terms = self.expand(node, is_added)
        for operation in reversed(operations):
            right = self.expand(operation.arguments[1], is_added != (operation.function == "-"))
            if operation.function not in ("+", "-") and not (terms and right):
                raise JaxselError(f"Both sides of {operation.function!r} must be terms, in {format_node(operation)}.")
            terms = self.apply_operator(operation.function, terms, right)
        return _deduplicate(terms)

    def add_variable(self, node: Node) -> frozenset[str]:
        """Register `node` as a variable, and return its main effect."""
        label = format_node(node)
        self.variables.setdefault(label, node)
        return frozenset([label])


def _deduplicate(terms: Iterable[frozenset[str]]) -> _Terms:
    """Return the distinct `terms` in order, raising `JaxselError` as soon as they exceed `MAX_TERMS`."""
    distinct: dict[frozenset[str], None] = {}
    for term in terms:
        distinct[term] = None
        if len(distinct) > MAX_TERMS:
            raise JaxselError(f"The formula expands to more than {MAX_TERMS:,} terms, which is the limit.")
    return list(distinct)


def _multiply_terms(left: _Terms, right: _Terms) -> _Terms:
    return _deduplicate(left_term | right_term for left_term in left for right_term in right)


def _merge_terms(terms: _Terms) -> _Terms:
    return [frozenset().union(*terms)]


def _subtract_terms(left: _Terms, right: _Terms) -> _Terms:
    removed = set(right)
    return [term for term in left if term not in removed]


_OPERATORS: dict[str, Callable[[_Terms, _Terms], _Terms]] = {
    "+": lambda left, right: left + right,
    "-": _subtract_terms,
    ":": _multiply_terms,
    "*": lambda left, right: left + right + _multiply_terms(left, right),
    "/": lambda left, right: left + _multiply_terms(_merge_terms(left), right),
    "%in%": lambda left, right: _multiply_terms(left, _merge_terms(right)),
}


def read_formula(text: str, dot: DotResolver) -> Formula:
    """Parse, expand and validate the formula `text`. `dot` lists the columns that `.` stands for."""
    if not isinstance(text, str):
        raise JaxselError(f"The formula must be text such as 'y ~ a + b', not {type(text).__name__}.")
    root = parse(text)
    if not (isinstance(root, Call) and root.function == "~" and len(root.arguments) == 2):
        raise JaxselError("The formula needs a response, a '~' and terms, as in 'y ~ a + b'.")
    response, right_side = root.arguments
    excluded_columns = {name for node in (response, *_find_groupings(right_side)) for name in find_names(node)}
    formula = _Expander(lambda: dot(excluded_columns)).build_formula(response, right_side)
    _validate_formula(formula)
    return formula


def _validate_formula(formula: Formula) -> None:
    """Raise `JaxselError` if `formula` has an unsupported function, too many columns, or its response as a term."""
    nodes = [formula.response, *formula.variables.values(), *formula.offsets]
    for term in formula.random:
        nodes.extend(term.effects.variables.values())
        nodes.extend(term.group.values())
    for node in nodes:
        # The content of a zi() term is a formula, which is checked when it is read.
        if node is formula.response or not (isinstance(node, Call) and node.function == "zi"):
            check_functions(node)
    if sum(_count_generated_columns(part) for node in nodes for part in walk(node)) > MAX_GENERATED_COLUMNS:
        raise JaxselError(f"poly() and cbind() make more than {MAX_GENERATED_COLUMNS:,} columns, which is the limit.")
    response_label = format_node(formula.response)
    if (response_label,) in formula.terms:
        raise JaxselError(f"The response {response_label} is also a term of the formula.")


def _count_generated_columns(node: Node) -> float:
    """Estimate the number of columns that the call `node` itself generates."""
    match node:
        case Call("cbind", arguments):
            return len(arguments)
        case Call("poly", (_, Constant(float(degree)), *_)):
            return min(degree, MAX_DEGREE)
        case Call("poly", (_, _, *_)):
            return MAX_DEGREE
    return 0


def _find_groupings(node: Node) -> Iterator[Node]:
    """Yield the grouping expression of each random term in `node`."""
    stack = [node]
    while stack:
        match stack.pop():
            case Call("|" | "||", (_, group)):
                yield group
            case Call("+" | "-" | "(", arguments):
                stack.extend(arguments)
