"""Parse R expressions into a tree, and print them back as R does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from jaxsel.errors import JaxselError

MAX_LENGTH = 100_000  # characters
MAX_NESTING = 50  # recursion depth of the parser
MAX_DEPTH = 200  # depth of one variable's syntax tree
_ERROR_CONTEXT_LENGTH = 30  # characters


@dataclass(frozen=True)
class Name:
    """This node refers to a column or a built-in constant."""

    name: str


@dataclass(frozen=True)
class Constant:
    """This node is a literal."""

    value: float | str | bool


@dataclass(frozen=True, eq=False)
class Call:
    """This node applies a function, an operator or parentheses. `keywords` holds each argument's name, or None."""

    function: str
    arguments: tuple["Node", ...]
    keywords: tuple[str | None, ...] = ()


Node = Name | Constant | Call

_NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)|`(?P<quoted>[^`]+)`
    |(?P<name>(?:{_NAME}::(?={_NAME}\s*\())?{_NAME})|(?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<symbol>%[^%\s]*%|<-|\*\*|\|\||&&|[<>=!]=|[-+*/^:~|&!<>=(),])|(?P<stray>\S))""",
    re.VERBOSE,
)
_COMPARISONS = ("==", "!=", "<", ">", "<=", ">=")
# R's operator precedence. A higher number binds more tightly.
_BINARY_PRECEDENCE = {
    **{"~": 1, "|": 2, "||": 2, "&": 3, "&&": 3},
    **dict.fromkeys(_COMPARISONS, 5),
    **{"+": 6, "-": 6, "*": 7, "/": 7, "%%": 8, "%/%": 8, "%in%": 8, ":": 9, "^": 11},
}
_UNARY_PRECEDENCE = {"~": 1, "!": 4, "+": 10, "-": 10}
_UNSPACED_OPERATORS = {"/", "^", ":", "%%", "%/%"}
_ESCAPES = {"\\": "\\", '"': '"', "n": "\n", "t": "\t", "r": "\r"}
_ESCAPED_CHARACTERS = str.maketrans({character: f"\\{code}" for code, character in _ESCAPES.items()})
_UNSUPPORTED_SYMBOLS = {
    "$": "Name the column alone, and pass its table as `data`",
    "[": "Select rows or columns in the data before fitting",
    "{": "Put arithmetic inside I()",
    "<-": "To compare with a negative number, write x < -1",
}


class _Parser:
    """This parser uses precedence climbing, with one token of lookahead."""

    def __init__(self, text: str) -> None:
        self.text = text.rstrip()
        self.tokens = _TOKEN.finditer(self.text)
        self.advance()

    def advance(self) -> None:
        """Load the next token: its `kind`, its text `value`, its `position`, and `symbol` if it is punctuation."""
        match = next(self.tokens, None)
        self.kind = str(match.lastgroup) if match else "end"
        self.value = match[self.kind] if match else ""
        self.position = match.start(self.kind) if match else len(self.text)
        self.symbol = self.value.replace("**", "^") if self.kind == "symbol" else None

    def accept(self, symbol: str) -> bool:
        """Consume the current token if it is `symbol`, and return whether it was."""
        if self.symbol != symbol:
            return False
        self.advance()
        return True

    def create_syntax_error(self, expected: str) -> JaxselError:
        """Return the error for finding the current token in place of `expected`."""
        if self.kind in ("symbol", "stray") and (self.value in _UNSUPPORTED_SYMBOLS or self.value.startswith("%")):
            alternative = _UNSUPPORTED_SYMBOLS.get(self.value, "The operators with % are %%, %/% and %in%")
            return JaxselError(
                f"Cannot read the formula: {self.value!r} is not supported. {alternative}. "
                "Put a column name with symbols in `backticks`."
            )
        actual = "the end" if self.kind == "end" else repr(self.value)
        hint = " Put a column name with spaces or symbols in `backticks`." if self.kind not in ("end", "symbol") else ""
        context = self.text[max(0, self.position - _ERROR_CONTEXT_LENGTH) : self.position].strip()
        return JaxselError(f"Cannot read the formula: expected {expected} after {context!r}, but found {actual}.{hint}")

    def parse_expression(self, outer_precedence: int, nesting: int) -> Node:
        """Parse an expression whose binary operators all bind more tightly than `outer_precedence`."""
        if nesting > MAX_NESTING:
            raise JaxselError(f"The formula is nested more than {MAX_NESTING} levels deep.")
        left = self.parse_operand(nesting)
        while self.symbol in _BINARY_PRECEDENCE and _BINARY_PRECEDENCE[self.symbol] > outer_precedence:
            operator = self.symbol
            self.advance()
            is_right_associative = operator == "^"
            right = self.parse_expression(_BINARY_PRECEDENCE[operator] - int(is_right_associative), nesting + 1)
            left = Call(operator, (left, right))
            if operator in _COMPARISONS and self.symbol in _COMPARISONS:
                raise JaxselError("Cannot read the formula: comparisons cannot be chained. Write a < x & x < b.")
        return left

    def parse_operand(self, nesting: int) -> Node:
        """Parse a unary operation, a parenthesised expression, a literal, a call or a name."""
        kind = self.kind
        value = self.value
        if self.symbol in _UNARY_PRECEDENCE:
            self.advance()
            return Call(value, (self.parse_expression(_UNARY_PRECEDENCE[value], nesting + 1),))
        if self.accept("("):
            inner = self.parse_expression(0, nesting + 1)
            if not self.accept(")"):
                raise self.create_syntax_error("an operator or ')'")
            return Call("(", (inner,))
        if kind in ("symbol", "stray", "end"):
            raise self.create_syntax_error("a name or a number")
        self.advance()
        if kind == "number":
            return Constant(float(value.rstrip("L")))
        if kind == "text":
            return Constant(re.sub(r"\\(u[0-9a-fA-F]{4}|.)", _decode_escape, value[1:-1]))
        if kind == "name" and value in ("TRUE", "FALSE"):
            return Constant(value == "TRUE")
        return self.parse_call(value, nesting) if kind == "name" and self.accept("(") else Name(value)

    def parse_call(self, function: str, nesting: int) -> Call:
        """Parse the arguments of `function`, whose opening parenthesis has been consumed."""
        arguments: list[Node] = []
        keywords: list[str | None] = []
        while not self.accept(")"):
            if arguments and not self.accept(","):
                raise self.create_syntax_error("',' or ')'")
            keyword = None
            argument = self.parse_expression(0, nesting + 1)
            if isinstance(argument, Name) and self.accept("="):
                keyword = argument.name
                argument = self.parse_expression(0, nesting + 1)
            arguments.append(argument)
            keywords.append(keyword)
        return Call(function, tuple(arguments), tuple(keywords))


def _decode_escape(match: re.Match[str]) -> str:
    code = match[1]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    if code not in _ESCAPES and code != "'":
        raise JaxselError(f"Cannot read the formula: the escape \\{code} is not supported. Write a backslash as \\\\.")
    return _ESCAPES.get(code, code)


def parse(text: str) -> Node:
    """Return the syntax tree of the R expression `text`."""
    if len(text) > MAX_LENGTH:
        raise JaxselError(f"The formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    parser = _Parser(text)
    node = parser.parse_expression(0, 0)
    if parser.kind != "end":
        raise parser.create_syntax_error("an operator")
    return node


def format_number_label(value: float) -> str:
    """Format `value` as R does: 15 significant digits, in fixed notation unless scientific is shorter."""
    if not abs(value) < float("inf"):
        return str(value).capitalize()
    value = value + 0.0  # turns -0.0 into 0.0
    mantissa, exponent = f"{value:.14e}".split("e")
    mantissa = mantissa.rstrip("0").rstrip(".")
    digit_count = sum(character.isdigit() for character in mantissa)
    decimal_count = max(digit_count - 1 - int(exponent), 0)
    fixed = f"{value:.{decimal_count}f}"
    scientific = f"{mantissa}e{exponent}"
    return fixed if len(fixed) <= len(scientific) else scientific


def format_node(node: Node, depth: int = 0) -> str:
    """Format `node` as R's `deparse` does, which is how R labels terms."""
    if depth > MAX_DEPTH:
        raise JaxselError(f"One variable of the formula chains more than {MAX_DEPTH} operations.")
    match node:
        case Name(name):
            return name if re.fullmatch(_NAME, name) and name not in ("TRUE", "FALSE") else f"`{name}`"
        case Constant(bool(value)):
            return str(value).upper()
        case Constant(str(value)):
            return f'"{value.translate(_ESCAPED_CHARACTERS)}"'
        case Constant(value):
            return format_number_label(float(value))
    parts = [format_node(argument, depth + 1) for argument in node.arguments]
    if node.function == "(":
        return f"({parts[0]})"
    if is_operator(node):
        separator = node.function if node.function in _UNSPACED_OPERATORS else f" {node.function} "
        return node.function + parts[0] if len(parts) == 1 else separator.join(parts)
    labeled_parts = [f"{keyword} = {part}" if keyword else part for keyword, part in zip(node.keywords, parts)]
    return f"{node.function}({', '.join(labeled_parts)})"


def is_operator(node: Node) -> bool:
    return isinstance(node, Call) and (node.function in _BINARY_PRECEDENCE or node.function in _UNARY_PRECEDENCE)


def walk(node: Node) -> Iterator[Node]:
    """Yield `node` and its descendants in pre-order."""
    stack = [node]
    while stack:
        part = stack.pop()
        yield part
        if isinstance(part, Call):
            stack.extend(reversed(part.arguments))


def find_names(node: Node) -> Iterator[str]:
    """Yield the name of each `Name` in `node`, from left to right."""
    return (part.name for part in walk(node) if isinstance(part, Name))
