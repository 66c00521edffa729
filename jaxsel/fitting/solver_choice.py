"""Choose and build the solver for a design and a model.

| Model         | Fixed effects only   | With random terms   |
|---------------|----------------------|---------------------|
| Least squares | `LeastSquaresSolver` | `LinearMixedSolver` |
| Any other     | `NewtonSolver`       | `LaplaceSolver`     |
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxsel.design.coding import compute_margins
from jaxsel.design.design import Design
from jaxsel.design.formula.syntax import format_node
from jaxsel.errors import JaxselError, check_count
from jaxsel.models.protocol import BoundModel
from jaxsel.solvers.fits import Solver
from jaxsel.solvers.laplace.solver import LaplaceSolver
from jaxsel.solvers.least_squares.solver import LeastSquaresSolver
from jaxsel.solvers.least_squares.subsets import LeastSquaresSubsetSolver
from jaxsel.solvers.likelihood import Outcome
from jaxsel.solvers.linear_mixed.grid import GridSubsetSolver
from jaxsel.solvers.linear_mixed.solver import LinearMixedSolver
from jaxsel.solvers.nesting import SubmodelLattice, choose_droppable_terms
from jaxsel.solvers.newton.solver import NewtonSolver
from jaxsel.solvers.random_effects.structure import RandomTermData
from jaxsel.solvers.scaling import reduce_rows
from jaxsel.solvers.subset_reduction import SubsetSolver

MAX_QUADRATURE_POINTS = 100


class SolverOptions(NamedTuple):
    """The options of a problem's solver. The problem's replicates inherit them.

    Attributes:
        reml: Whether a linear mixed model is fitted by restricted maximum likelihood.
        quadrature_points: The nodes of a GLMM's quadrature. None selects the Laplace approximation, with a fallback.
        is_quadrature_fallback: Whether `quadrature_points` was set because that approximation had no maximum.
        searched_terms: The terms that an exhaustive search varies.
    """

    reml: bool = False
    quadrature_points: int | None = None
    is_quadrature_fallback: bool = False
    searched_terms: np.ndarray | None = None


def check_solver_options(design: Design, family: BoundModel, options: SolverOptions) -> None:
    """Raise `JaxselError` if one of `options` does not apply to a model with this `design` and `family`."""
    is_least_squares = family.capabilities.is_least_squares
    if options.reml and not (design.random and is_least_squares):
        raise JaxselError(
            "`reml` is for linear mixed models: a gaussian response, the identity link and a random term."
        )
    if options.quadrature_points is None:
        return
    check_count("quadrature_points", options.quadrature_points, 1, MAX_QUADRATURE_POINTS)
    if not design.random or is_least_squares:
        raise JaxselError("`quadrature_points` is for GLMMs. This model's likelihood is exact, so leave it out.")
    if options.quadrature_points > 1 and not has_one_scalar_effect(design):
        labels = " + ".join(block.term.label for block in design.random)
        raise JaxselError(
            f"`quadrature_points` above 1 needs one random term with one effect, such as (1 | group), not {labels}."
        )


def has_one_scalar_effect(design: Design) -> bool:
    """Return whether `design` has exactly one random effect per group, as quadrature requires."""
    return sum(len(block.names) for block in design.random) == 1


def create_solver(design: Design, family: BoundModel, outcome: Outcome, options: SolverOptions) -> Solver:
    """Return the solver for the models of `design`. Raises `JaxselError` if `outcome` is constant."""
    if family.capabilities.is_least_squares:
        return _create_linear_solver(design, outcome, options)
    return _create_iterative_solver(design, family, outcome, options)


def create_subset_solver(solver: Solver) -> SubsetSolver | None:
    """Return a solver that shares work between all subsets of some terms, or None if `solver` has none."""
    if isinstance(solver, LeastSquaresSolver):
        return LeastSquaresSubsetSolver(solver)
    if isinstance(solver, LinearMixedSolver) and GridSubsetSolver.is_applicable(solver):
        return GridSubsetSolver(solver)
    return None


def _create_linear_solver(
    design: Design, outcome: Outcome, options: SolverOptions
) -> LeastSquaresSolver | LinearMixedSolver:
    y = outcome.y - design.offset
    reduced = reduce_rows(design.x, y, outcome.weights, design.coding.has_intercept)
    if not reduced.response_varies:
        raise _create_constant_response_error(design)
    fixed_effects_solver = LeastSquaresSolver(reduced, outcome.weights)
    if not design.random:
        return fixed_effects_solver

    is_used = outcome.weights > 0
    random_terms = _select_random_terms(design, is_used)
    for block, term in zip(design.random, random_terms):
        if block.term.effects.intercept and np.bincount(term.codes).max() < 2:
            raise JaxselError(f"Each group of {block.term.label} has one row, so it cannot be told from the residual.")
    return LinearMixedSolver(
        fixed_effects_solver,
        design.x[is_used],
        y[is_used],
        outcome.weights[is_used],
        random_terms,
        design.coding.global_column_count,
        options.reml,
    )


def _create_iterative_solver(
    design: Design, family: BoundModel, outcome: Outcome, options: SolverOptions
) -> NewtonSolver | LaplaceSolver:
    is_used = outcome.weights > 0
    y = outcome.y[is_used]
    # A constant count inside the mean's range has a finite likelihood, and so is a valid response.
    if (y == y[0]).all() and (y[0] in family.mean_bounds or not family.capabilities.is_discrete):
        raise _create_constant_response_error(design)

    fixed_effects_solver = NewtonSolver(design.x, design.offset, outcome, family, design.coding)
    solver: NewtonSolver | LaplaceSolver = fixed_effects_solver
    if design.random:
        random_terms = _select_random_terms(design, is_used)
        solver = LaplaceSolver(fixed_effects_solver, random_terms, options.quadrature_points or 1)
    if not solver.likelihood.is_convex:
        solver.lattice = _create_lattice(design, solver.max_submodels, options.searched_terms)
    return solver


def _create_lattice(design: Design, max_submodels: int, searched_terms: np.ndarray | None) -> SubmodelLattice:
    """Return the submodels whose fits serve as starting points where the likelihood can have several maxima."""
    coding = design.coding
    is_secondary_term = coding.predictor_of_column[coding.starts[: coding.term_count]] > 0
    droppable_terms = choose_droppable_terms(max_submodels, is_secondary_term, searched_terms)
    return SubmodelLattice(coding.term_of_column, compute_margins(design.formula), droppable_terms)


def _select_random_terms(design: Design, is_used: np.ndarray) -> list[RandomTermData]:
    """Return the random terms of `design`, restricted to the rows where `is_used`."""
    return [
        RandomTermData(
            block.fitted.codes[is_used], block.fitted.z[is_used], len(block.groups), block.term.is_correlated
        )
        for block in design.random
    ]


def _create_constant_response_error(design: Design) -> JaxselError:
    response_name = format_node(design.formula.response)
    return JaxselError(f"The response {response_name} is constant in the rows used, so there is nothing to explain.")
