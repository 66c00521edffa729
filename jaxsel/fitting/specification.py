"""The user's options for a model, apart from its formula and data."""

from __future__ import annotations

from typing import Any, NamedTuple


class Specification(NamedTuple):
    """The arguments of the same names that `fit`, `dredge` and the other public functions share."""

    family: Any = "gaussian"  # a registered name or a `ModelClass`
    link: str | None = None
    weights: Any = None
    dispersion: float | None = None
    zero_inflation: str | None = None
    reml: bool = False
    quadrature_points: int | None = None
