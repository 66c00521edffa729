"""Derivatives of elementwise formulas, by arithmetic on truncated multivariate Taylor series (jets).

A family defines its likelihood once, and a solver extracts the derivatives that it needs. JAX's automatic
differentiation would do this for compiled kernels only, whereas jets also work on NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from itertools import cycle
from typing import Any

from jaxsel.runtime.backend import Array, get_namespace

Order = tuple[int, ...]  # a multi-index: the number of differentiations with respect to each variable


class Jet:
    """A Taylor series that is truncated to `orders`. `terms` has its coefficients, and may omit those that are 0."""

    __array_ufunc__ = None  # makes NumPy defer `array * jet` to `__rmul__`

    def __init__(self, terms: dict[Order, Array], orders: frozenset[Order]) -> None:
        self.terms = terms
        self.orders = orders
        self.zero_order = min(orders)

    @property
    def value(self) -> Array:
        return self.terms[self.zero_order]

    def derivative(self, *variables: int) -> Array:
        """Return the partial derivative with respect to the indices `variables`: (0, 0, 1) gives d³/dx₀²dx₁."""
        order, factorial = _get_order_and_factorial(variables, len(self.zero_order))
        assert order in self.orders
        return _multiply(self.terms.get(order, 0.0), factorial)

    def gradient(self, *variables: int) -> list[Array]:
        """Return the derivative of `derivative(*variables)` with respect to each variable."""
        return [self.derivative(*variables, index) for index in range(len(self.zero_order))]

    def __add__(self, other: Any) -> "Jet":
        terms = dict(self.terms)
        for order, term in _get_terms(other, self.zero_order).items():
            terms[order] = terms[order] + term if order in terms else term
        return Jet(terms, self.orders)

    def __mul__(self, other: Any) -> "Jet":
        if not isinstance(other, Jet):
            return Jet({order: _multiply(term, other) for order, term in self.terms.items()}, self.orders)
        terms: dict[Order, Array] = {}
        for first_order, first_term in self.terms.items():
            for second_order, second_term in other.terms.items():
                order = _add_orders(first_order, second_order)
                if order not in self.orders:
                    continue
                if order in terms:
                    terms[order] = terms[order] + _multiply(first_term, second_term)
                else:
                    terms[order] = _multiply(first_term, second_term)
        return Jet(terms, self.orders)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Jet":
        return self * -1.0

    def __sub__(self, other: Any) -> "Jet":
        terms = dict(self.terms)
        for order, term in _get_terms(other, self.zero_order).items():
            terms[order] = terms[order] - term if order in terms else -term
        return Jet(terms, self.orders)

    def __rsub__(self, other: Any) -> "Jet":
        return Jet({self.zero_order: other}, self.orders) - self

    def __truediv__(self, other: Any) -> "Jet":
        return self * reciprocal(other)

    def __rtruediv__(self, other: Any) -> "Jet":
        return reciprocal(self) * other


@cache
def _add_orders(first: Order, second: Order) -> Order:
    return tuple(map(int.__add__, first, second))


@cache
def _get_order_and_factorial(variables: tuple[int, ...], variable_count: int) -> tuple[Order, float]:
    """Return the multi-index of `variables`, and its factorial, which converts a Taylor coefficient to a derivative."""
    order = tuple(map(variables.count, range(variable_count)))
    return order, float(math.prod(map(math.factorial, order)))


def _get_terms(x: Any, zero_order: Order) -> dict[Order, Array]:
    """Return the Taylor coefficients of `x`, which is a jet or a constant."""
    return x.terms if isinstance(x, Jet) else {zero_order: x}


def _multiply(first: Array, second: Array) -> Array:
    """Return `first * second`, without an array operation if either is the Python float 1."""
    if type(first) is float and first == 1:
        return second
    if type(second) is float and second == 1:
        return first
    return first * second


def create_variables(values: Sequence[Array], max_order: int, keep: Callable[[Order], bool] | None = None) -> list[Jet]:
    """Return an independent variable for each of `values`, with the derivatives up to total order `max_order`.

    If the predicate `keep` is passed, only the orders that it accepts are computed.
    """
    all_orders: list[Order] = [()]
    for _ in values:
        all_orders = [(*order, degree) for order in all_orders for degree in range(max_order + 1 - sum(order))]
    orders = frozenset(filter(keep, all_orders))
    zero_order = all_orders[0]

    variables = []
    for index, value in enumerate(values):
        terms = {zero_order: value}
        unit_order = (*zero_order[:index], 1, *zero_order[index + 1 :])
        if unit_order in orders:
            terms[unit_order] = 1.0
        variables.append(Jet(terms, orders))
    return variables


def differentiate(function: Callable[[Jet], Jet], x: Array, order: int = 1) -> Array:
    """Return the derivative of this `order` of the elementwise `function` at `x`, with the shape of `x`."""
    (variable,) = create_variables([x], order)
    return function(variable).derivative(*[0] * order) * get_namespace(x).ones_like(x)


def get_value(x: Any) -> Array:
    """Return the value of the jet `x`, or `x` itself if it is a constant."""
    return x.value if isinstance(x, Jet) else x


def sum_leading_axis(x: Any) -> Any:
    """Return the sum of the jet or array `x` over its first axis. Every coefficient must have that axis in full."""
    if isinstance(x, Jet):
        return Jet({order: term.sum(0) for order, term in x.terms.items()}, x.orders)
    return x.sum(0)


def primitive(derivatives: Callable[[Any, Array], Iterator[Array]]) -> Callable[[Any], Any]:
    """Make a function f of arrays and jets from `derivatives(xp, x)`, which yields f(x), f'(x), f''(x) and so on.

    For a jet with value a, f(a + h) is the sum of f⁽ᵏ⁾(a) hᵏ / k!. Only the derivatives that it needs are evaluated.
    """

    @wraps(derivatives)
    def apply(x: Any) -> Any:
        value = get_value(x)
        series = derivatives(get_namespace(value), value)
        if not isinstance(x, Jet):
            return next(series)
        increment = Jet({order: term for order, term in x.terms.items() if order != x.zero_order}, x.orders)
        result = Jet({x.zero_order: next(series)}, x.orders)
        scaled_power = increment  # hᵏ / k!, where k is `degree`
        degree = 1
        while scaled_power.terms:
            result = result + scaled_power * next(series)
            degree += 1
            scaled_power = scaled_power * increment * (1 / degree)
        return result

    return apply


def where(condition: Array, if_true: Any, if_false: Any) -> Any:
    """Select elementwise from `if_true` or `if_false` by `condition`. Each may be a jet or a constant."""
    xp = get_namespace(condition)
    jet = if_true if isinstance(if_true, Jet) else if_false
    if not isinstance(jet, Jet):
        return xp.where(condition, if_true, if_false)
    true_terms = _get_terms(if_true, jet.zero_order)
    false_terms = _get_terms(if_false, jet.zero_order)
    zero = jet.value.dtype.type(0)  # selecting between two Python floats would give float64
    terms = {
        order: xp.where(condition, true_terms.get(order, zero), false_terms.get(order, zero))
        for order in true_terms | false_terms
    }
    return Jet(terms, jet.orders)


def _generate_power_derivatives(term: Array, inverse: Array, exponent: float) -> Iterator[Array]:
    """Yield `term`, a constant multiple of x^`exponent`, and then its derivatives. `inverse` is 1 / x."""
    while True:
        yield term
        term = term * inverse * exponent
        exponent -= 1


@primitive
def reciprocal(xp: Any, x: Array) -> Iterator[Array]:
    inverse = 1 / x
    yield from _generate_power_derivatives(inverse, inverse, -1)


@primitive
def sqrt(xp: Any, x: Array) -> Iterator[Array]:
    yield from _generate_power_derivatives(xp.sqrt(x), 1 / x, 0.5)


@primitive
def log(xp: Any, x: Array) -> Iterator[Array]:
    yield xp.log(x)
    inverse = 1 / x
    yield from _generate_power_derivatives(inverse, inverse, -1)


@primitive
def exp(xp: Any, x: Array) -> Iterator[Array]:
    value = xp.exp(x)
    while True:
        yield value


@primitive
def sin(xp: Any, x: Array) -> Iterator[Array]:
    yield from cycle([xp.sin(x), xp.cos(x), -xp.sin(x), -xp.cos(x)])
