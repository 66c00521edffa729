"""Random terms as scalar effects, and their covariances as working parameters.

An *effect* is one column of one random term, with a value for each group. The effects are L u for standard normal u,
where the covariance factor L is lower triangular. Its free *entries* are functions of the *working* parameters, on
which the optimiser operates.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.backend import Array, get_namespace
from jaxsel.solvers.fits import ParameterEstimates

# On the working scale.
_MAX_WORKING_VALUE = 60  # prevents overflow
_MIN_WORKING_VARIANCE = 1e-30  # replaces a variance of 0, at which the chain rule would divide by 0
_SINGULAR_TOLERANCE = 1e-4  # an entry below this is on the boundary
_MIN_INTERIOR_VALUE = 0.3  # of a diagonal entry in a starting point

# Relative to the variance of a row with an information of 1.
_INITIAL_VARIANCE = 0.5
_ALTERNATIVE_VARIANCE = 4.0


class RandomTermData(NamedTuple):
    """One random term: each row's group, the term's columns, and whether their effects may be correlated."""

    codes: Int[np.ndarray, " rows"]
    z: Float[np.ndarray, "rows term_effects"]
    group_count: int
    is_correlated: bool


class EffectLayout(NamedTuple):
    """The sparsity pattern of the effects, in their order of elimination. It is a static argument of the kernels.

    Attributes:
        sizes: Each effect's number of groups, with padding.
        factor_indices: Each effect's grouping factor. Effects with equal indices have the same groups.
        is_intercept: Whether each effect's column is all ones.
        nested_count: The number of leading effects that are each nested in the next. Their blocks stay diagonal
            during elimination. The others are *crossed*.
        entries: The row and column of each free entry of L.
    """

    sizes: tuple[int, ...]
    factor_indices: tuple[int, ...]
    is_intercept: tuple[bool, ...]
    nested_count: int
    entries: tuple[tuple[int, int], ...]

    @property
    def nested_size(self) -> int:
        """The total number of groups of the nested effects."""
        return sum(self.sizes[: self.nested_count])

    @property
    def crossed_size(self) -> int:
        """The total number of groups of the crossed effects."""
        return sum(self.sizes[self.nested_count :])

    @property
    def is_alone_in_column(self) -> Bool[np.ndarray, " entries"]:
        """A mask of the entries that are alone in their column of L, and so affect the model only by their square."""
        columns = [column for _, column in self.entries]
        return np.bincount(columns)[columns] == 1

    @property
    def lower(self) -> Float[np.ndarray, " entries"]:
        """The lower bounds of the working parameters."""
        return np.where(self.is_alone_in_column, 0, -np.inf)

    @property
    def is_diagonal(self) -> Bool[np.ndarray, " entries"]:
        """A mask of the entries on the diagonal of L."""
        return np.array([row == column for row, column in self.entries])

    def compute_factor_entries(
        self, working: Float[Array, "models entries"], max_group_information: Float[Array, " entries"]
    ) -> tuple[Float[Array, "models entries"], Float[Array, "models entries"]]:
        """Return the entries of L at the parameters `working`, and their derivatives by those parameters.

        An entry times sqrt(`max_group_information`) is sqrt(exp(w) - 1) if it is alone in its column, and otherwise
        sinh(w). The working scale is therefore linear near 0 and logarithmic beyond.
        """
        xp = get_namespace(working)
        working = working.clip(-_MAX_WORKING_VALUE, _MAX_WORKING_VALUE)
        is_alone = self.is_alone_in_column
        root = xp.sqrt(xp.expm1(working.clip(_MIN_WORKING_VARIANCE)))
        value = xp.where(is_alone, root, xp.sinh(working))
        derivative = xp.where(is_alone, xp.exp(working) / (2 * root), xp.cosh(working))
        scale = xp.sqrt(max_group_information)
        return value / scale, derivative / scale

    def is_negligible(self, working: Float[Array, "models entries"]) -> Bool[Array, "models entries"]:
        """Return a mask of the parameters in `working` whose entries count as 0."""
        return abs(working) < np.where(self.is_alone_in_column, _SINGULAR_TOLERANCE**2, _SINGULAR_TOLERANCE)


class Grouping(NamedTuple):
    """The arrays that define Z, for each effect.

    Attributes:
        codes: Each row's group.
        values: The effect's column.
        parents: For nested effects (k, j) with different grouping factors, the group of j that contains each of k's.
    """

    codes: tuple[Int[Array, " rows"], ...]
    values: tuple[Float[Array, "rows 1"], ...]
    parents: dict[tuple[int, int], Int[Array, " _"]]


@dataclass(frozen=True)
class RandomStructure:
    """The random part of a model, which all its candidates share.

    Attributes:
        layout: The sparsity pattern of the effects.
        grouping: The arrays that define Z.
        effect_indices: Each term's effects.
        transforms: For each term, the matrix T for which its effects have the columns `z @ T`.
        max_group_information: For each entry of L, the largest information that one group has on its row's effect.
    """

    layout: EffectLayout
    grouping: Grouping
    effect_indices: list[np.ndarray]
    transforms: list[np.ndarray]
    max_group_information: Float[np.ndarray, " entries"]

    @property
    def entry_count(self) -> int:
        """The number of variance parameters."""
        return len(self.layout.entries)

    @property
    def initial_parameters(self) -> Float[np.ndarray, " entries"]:
        """The default starting point, on the working scale."""
        return self.compute_uncorrelated_start(_INITIAL_VARIANCE)

    def compute_uncorrelated_start(self, variance: float) -> Float[np.ndarray, " entries"]:
        """Return the working parameters of uncorrelated effects that each have this `variance`."""
        variance_ratio = variance * self.max_group_information
        working = np.where(
            self.layout.is_alone_in_column, np.log1p(variance_ratio), np.arcsinh(np.sqrt(variance_ratio))
        )
        return working * self.layout.is_diagonal

    def compute_alternative_start(
        self, working: Float[np.ndarray, "models entries"]
    ) -> Float[np.ndarray, "models entries"]:
        """Return a start with large variances and the opposite correlations to `working`.

        With few groups, a minimum on the boundary may be only a local one.
        """
        diagonal = np.copysign(self.compute_uncorrelated_start(_ALTERNATIVE_VARIANCE), working)
        return np.where(self.layout.is_diagonal, diagonal, -working)

    def move_off_boundary(self, working: Float[np.ndarray, "*models entries"]) -> Float[np.ndarray, "*models entries"]:
        """Return `working` with its variances away from 0, where a gradient can vanish without a minimum."""
        is_near_boundary = self.layout.is_diagonal & (np.abs(working) < _MIN_INTERIOR_VALUE)
        return np.where(is_near_boundary, _MIN_INTERIOR_VALUE, working)

    def compute_factor_entries(
        self, working: Float[np.ndarray, "models entries"]
    ) -> tuple[Float[np.ndarray, "models entries"], Float[np.ndarray, "models entries"]]:
        """Return the entries of L at the parameters `working`, and their derivatives by those parameters."""
        return self.layout.compute_factor_entries(working, self.max_group_information)

    def snap_to_boundary(
        self, working: Float[np.ndarray, "models entries"]
    ) -> tuple[Float[np.ndarray, "models entries"], Bool[np.ndarray, " models"]]:
        """Return the entries of L at `working` with negligible ones set to 0, and a mask of the singular models."""
        is_negligible = self.layout.is_negligible(working)
        entries, _ = self.compute_factor_entries(working)
        return np.where(is_negligible, 0, entries), (is_negligible & self.layout.is_diagonal).any(1)

    def build_factors(
        self, entries: Float[np.ndarray, "models entries"]
    ) -> Float[np.ndarray, "models effects effects"]:
        """Return each model's L as a dense matrix, from its `entries`."""
        effect_count = len(self.layout.sizes)
        factors = np.zeros((len(entries), effect_count, effect_count))
        rows, columns = np.transpose(self.layout.entries)
        factors[:, rows, columns] = entries
        return factors

    def compute_covariances(
        self, entries: Float[np.ndarray, "models entries"]
    ) -> list[Float[np.ndarray, "models _ _"]]:
        """Return each term's covariance matrix at the factor `entries`, in the units of the term's columns."""
        factors = self.build_factors(entries)
        covariances = []
        for indices, transform in zip(self.effect_indices, self.transforms):
            term_factor = transform @ factors[:, indices[:, None], indices]
            covariances.append(term_factor @ term_factor.mT)
        return covariances

    def compute_modes(
        self, entries: Float[np.ndarray, "models entries"], spherical_modes: Float[np.ndarray, "models modes"]
    ) -> list[Float[np.ndarray, "models _ _"]]:
        """Return each term's conditional modes L u from the factor `entries` and the `spherical_modes` u.

        They have the axes (models, groups, columns), and the units of the term's columns.
        """
        spherical_parts = np.split(spherical_modes, np.cumsum(self.layout.sizes)[:-1], axis=1)
        effect_modes = [np.zeros_like(part) for part in spherical_parts]
        for (row, column), entry in zip(self.layout.entries, entries.T):
            effect_modes[row] += entry[:, None] * spherical_parts[column]
        return [
            np.stack([effect_modes[index] for index in indices], 2) @ transform.T
            for indices, transform in zip(self.effect_indices, self.transforms)
        ]

    def evaluate_effects(
        self, estimates: ParameterEstimates, terms: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> tuple[Float[np.ndarray, "models rows"], Float[np.ndarray, "models rows"]]:
        """Return each row's sum of the modes of known groups, and its variance from new groups, under `estimates`.

        `terms` holds each random term's group codes and columns. The code of a new group is -1.
        """
        assert estimates.factor_entries is not None and estimates.modes is not None
        term_modes = self.compute_modes(estimates.factor_entries, estimates.modes)
        term_covariances = self.compute_covariances(estimates.factor_entries)
        shape = (len(estimates.factor_entries), len(terms[0][0]))
        known_effects = np.zeros(shape)
        new_group_variance = np.zeros(shape)
        for (codes, z), modes, covariance in zip(terms, term_modes, term_covariances):
            known_effects += (modes[:, codes] * z).sum(2) * (codes >= 0)
            new_group_variance += (z @ covariance * z).sum(2) * (codes < 0)
        return known_effects, new_group_variance
