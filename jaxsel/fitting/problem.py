"""The `Problem` record: a design with its model and solver. Every search and result works on one."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxsel.design.coding import TermIndices
from jaxsel.design.design import Design, build_design
from jaxsel.design.inflation import InflatedFormula
from jaxsel.errors import JaxselError
from jaxsel.fitting import residuals
from jaxsel.fitting.solver_choice import (
    SolverOptions,
    check_solver_options,
    create_solver,
    create_subset_solver,
    has_one_scalar_effect,
)
from jaxsel.fitting.specification import Specification
from jaxsel.models.links import Link
from jaxsel.models.protocol import BoundModel, Capabilities
from jaxsel.models.registry import get_model_class
from jaxsel.solvers.device_reduction import DeviceKernel
from jaxsel.solvers.failures import FailureLog
from jaxsel.solvers.fits import ColumnIndices, FitBatch, Solver, Status
from jaxsel.solvers.gram import GramSolver
from jaxsel.solvers.laplace.solver import LaplaceSolver
from jaxsel.solvers.least_squares.solver import LeastSquaresSolver
from jaxsel.solvers.likelihood import Outcome
from jaxsel.solvers.linear_mixed.solver import LinearMixedSolver
from jaxsel.solvers.newton.solver import NewtonSolver
from jaxsel.solvers.random_effects.structure import RandomStructure
from jaxsel.solvers.scaling import Scaling
from jaxsel.solvers.subset_reduction import SubsetSolver

FALLBACK_QUADRATURE_POINTS = 25


@dataclass(frozen=True)
class Problem:
    """Everything that is needed to fit any submodel of one global model to one set of rows.

    Attributes:
        design: The global model's rows and columns.
        family: The likelihood, with its link and its linear predictors.
        outcome: The response, as `family` encodes it.
        solver: Fits batches of models. Code outside `jaxsel.fitting` uses the methods below instead.
        dispersion: The c-hat that all models of a quasi-likelihood analysis share, or None.
        options: Those with which `solver` was built.
        failures: The models whose fits have failed so far.
    """

    design: Design
    family: BoundModel
    outcome: Outcome
    solver: Solver
    dispersion: float | None = None
    options: SolverOptions = field(default_factory=SolverOptions)
    failures: FailureLog = field(default_factory=FailureLog)

    # The rows and columns.

    @property
    def row_count(self) -> int:
        """The number of rows with a positive weight."""
        return self.solver.row_count

    @property
    def column_count(self) -> int:
        """The number of the design's columns, including those of codings that only submodels use."""
        return len(self.design.coding.names)

    @property
    def term_count(self) -> int:
        """The number of selectable terms."""
        return self.design.coding.term_count

    @property
    def scaling(self) -> Scaling:
        """The map from the design's columns to the standardised ones, to which all estimates refer."""
        return self.solver.scaling

    @cached_property
    def term_widths(self) -> Int[np.ndarray, " terms"]:
        """Each term's number of usable columns."""
        coding = self.design.coding
        usable_before = np.concatenate([[0], self.scaling.is_usable.cumsum()])
        return (usable_before[coding.starts + coding.widths] - usable_before[coding.starts])[: self.term_count]

    @property
    def observation_sizes(self) -> Float[np.ndarray, " rows"]:
        """The number of observations of which each row's response is the average."""
        return self.family.get_observation_sizes(self.outcome)

    @property
    def structure(self) -> RandomStructure:
        """The structure of the random effects. Only a mixed model has one."""
        assert isinstance(self.solver, LinearMixedSolver | LaplaceSolver)
        return self.solver.structure

    # The kind of model.

    @property
    def link(self) -> Link:
        """The link of the mean."""
        return self.family.link

    @property
    def capabilities(self) -> Capabilities:
        return self.family.capabilities

    @property
    def specification(self) -> Specification:
        """The options that reproduce this problem from its formula, data and weights."""
        formula = self.design.formula
        return Specification(
            family=self.family.model_class,
            link=self.link.name,
            dispersion=self.dispersion,
            zero_inflation=formula.format_fixed_inflation() if isinstance(formula, InflatedFormula) else None,
            reml=self.reml,
            quadrature_points=self.options.quadrature_points,
        )

    @property
    def is_linear(self) -> bool:
        """Whether the models are fitted by least squares, without random terms."""
        return isinstance(self.solver, LeastSquaresSolver)

    @property
    def is_linear_mixed(self) -> bool:
        return isinstance(self.solver, LinearMixedSolver)

    @property
    def reml(self) -> bool:
        """Whether the models are fitted by restricted maximum likelihood."""
        return isinstance(self.solver, LinearMixedSolver) and self.solver.reml

    @property
    def is_binary(self) -> bool:
        """Whether every row is a single trial, so that the response cannot be overdispersed."""
        return self.capabilities.has_trials and bool(self.outcome.trials.max() == 1)

    @property
    def has_secondary_predictors(self) -> bool:
        """Whether there is a linear predictor besides the mean's, such as that of zero inflation."""
        return len(self.family.predictors) > 1

    @property
    def is_convex(self) -> bool:
        """Whether each row's loss is convex in all the predictors."""
        return self.family.loss_properties.is_convex_in_mean and not self.has_secondary_predictors

    @property
    def has_distribution(self) -> bool:
        """Whether responses can be drawn, which a quasi-likelihood analysis rules out."""
        return self.capabilities.has_distribution and self.dispersion is None

    @property
    def profiles_dispersion(self) -> bool:
        """Whether each model estimates a dispersion from its residuals."""
        return self.family.loss_properties.profiles_dispersion

    @property
    def estimates_dispersion(self) -> bool:
        """Whether tests are t and F tests on the residual degrees of freedom. A mixed model's are not."""
        return (self.profiles_dispersion or self.dispersion is not None) and not self.design.random

    # Fitting.

    def get_columns(self, term_indices: TermIndices) -> ColumnIndices:
        """Return the usable columns of the models with `term_indices`."""
        return self.design.coding.get_columns(term_indices, self.scaling.is_usable)

    def fit(self, term_indices: TermIndices, compiled: bool = False) -> Iterator[FitBatch]:
        """Fit the models with `term_indices`, and yield them in batches and in any order."""
        for fits in self.fit_columns(self.get_columns(term_indices), compiled):
            yield fits._replace(status=self.mark_aliased(term_indices[fits.model_indices], fits.status))

    def fit_columns(self, columns: ColumnIndices, compiled: bool = False) -> Iterator[FitBatch]:
        """Fit the models with `columns`, recording any failures and applying any shared `dispersion`."""
        if not len(columns):
            return
        for fits in self.solver.fit(columns, compiled):
            self.failures.record(fits, self.column_count)
            if self.dispersion is not None:
                fits = fits._replace(estimates=residuals.scale_dispersion(fits.estimates, self.dispersion))
            yield fits

    def fit_one(self, terms: Int[np.ndarray, " terms"]) -> FitBatch:
        """Return the fit of the model with `terms`, as a batch of one."""
        return next(self.fit(terms[None]))

    @cached_property
    def empty_fit(self) -> FitBatch:
        """The fit of the model with no selectable term."""
        return self.fit_one(np.arange(0))

    @cached_property
    def global_fit(self) -> FitBatch:
        """The fit of the model with every term."""
        return self.fit_one(np.arange(self.term_count))

    def mark_aliased(
        self, term_indices: Int[np.ndarray, "#models slots"], status: Int[np.ndarray, " models"]
    ) -> Int[np.ndarray, " models"]:
        """Return `status`, with ALIASED in place of OK for the models in `term_indices` that have an unusable column.

        The solver cannot report these, because it never receives a column of zeros, such as an empty cell's.
        """
        if self.scaling.is_usable.all():
            return status
        has_unusable_column = self.term_widths < self.design.coding.widths[: self.term_count]
        is_aliased = np.append(has_unusable_column, False)[term_indices].any(1)  # padding indexes the last entry
        return np.where((status == Status.OK) & is_aliased, Status.ALIASED, status)

    def estimate_seconds(self, column_count: float, compiled: bool) -> float:
        """Return the approximate time on one core to fit a model with `column_count` columns."""
        return self.solver.estimate_seconds(column_count, compiled)

    def get_batch_size(self, compiled: bool) -> int:
        """Return the smallest number of models for which a call to `fit` is efficient."""
        return self.solver.get_batch_size(compiled)

    # Optional solver capabilities.

    @cached_property
    def subset_solver(self) -> SubsetSolver | None:
        """The solver that shares work between all subsets of some terms, if there is one."""
        return create_subset_solver(self.solver)

    @property
    def gram_solver(self) -> GramSolver | None:
        """The solver, if every fit follows from one Gram matrix, so that neighbours and replicates are cheap."""
        return self.solver if isinstance(self.solver, LeastSquaresSolver) else None

    @property
    def supports_device_reduction(self) -> bool:
        """Whether an accelerator can fit and reduce whole blocks of these models, by `create_device_kernel`."""
        return isinstance(self.solver, NewtonSolver | LaplaceSolver) and self.solver.supports_device_kernel

    def create_device_kernel(self) -> DeviceKernel | None:
        """Return the kernel that reduces such blocks, or None if these data need the robust solver throughout."""
        assert isinstance(self.solver, NewtonSolver | LaplaceSolver)
        return self.solver.create_device_kernel()

    # Residuals and dispersion. `fits` holds one model.

    def compute_predictors(self, fits: FitBatch) -> list[Float[np.ndarray, " rows"]]:
        """Return the linear predictors of `fits` at the design's rows, with the offset and any conditional modes."""
        structure = self.structure if self.design.random else None
        return residuals.compute_fitted_predictors(self.design, self.scaling, structure, fits.estimates)

    @np.errstate(all="ignore")
    def compute_pearson_residuals(self, fits: FitBatch) -> Float[np.ndarray, " rows"]:
        """Return the Pearson residuals of `fits`, which are 0 in rows of weight 0."""
        predictors = self.compute_predictors(fits)
        return residuals.compute_pearson_residuals(self.family, self.outcome, predictors, fits.estimates)

    def compute_pearson_dispersion(self, fits: FitBatch) -> float:
        """Return the Pearson statistic of `fits` divided by its residual degrees of freedom, or NaN if it has none."""
        residual_df = self.row_count - int(fits.rank[0])
        if residual_df <= 0:
            return np.nan
        return float((self.compute_pearson_residuals(fits) ** 2).sum()) / residual_df

    @cached_property
    def pearson_dispersion(self) -> float:
        """The Pearson dispersion of the global model."""
        return self.compute_pearson_dispersion(self.global_fit)

    def with_dispersion(self, dispersion: float | None) -> "Problem":
        """Return the quasi-likelihood problem whose models share `dispersion`, by default the global model's."""
        residuals.check_overdispersion_allowed(self.family, dispersion)
        if dispersion is None:
            dispersion = self.pearson_dispersion
            residuals.check_estimated_dispersion(dispersion)
        return replace(self, dispersion=float(dispersion))

    # Quadrature.

    @property
    def quadrature_points(self) -> int:
        """The number of nodes of a GLMM's adaptive quadrature. One node is the Laplace approximation."""
        return self.options.quadrature_points or 1

    def describe_quadrature(self) -> str:
        """Return a sentence on the quadrature over the random effects, or "" if there is none."""
        if self.quadrature_points == 1:
            return ""
        reason = ", because the Laplace approximation has no maximum" if self.options.is_quadrature_fallback else ""
        return f"Fitted by adaptive Gauss-Hermite quadrature with {self.quadrature_points} points{reason}."

    @property
    def _can_switch_to_quadrature(self) -> bool:
        is_automatic = isinstance(self.solver, LaplaceSolver) and self.options.quadrature_points is None
        return is_automatic and has_one_scalar_effect(self.design)

    @property
    def allows_quadrature_fallback(self) -> bool:
        """Whether the Laplace approximation can lack a maximum, and quadrature may then replace it."""
        can_lack_maximum = self.family.loss_properties.uses_observed_information or not self.is_convex
        return can_lack_maximum and self._can_switch_to_quadrature

    @property
    def needs_quadrature(self) -> bool:
        """Whether the Laplace approximation has failed for some model so far, and quadrature may replace it."""
        if not self.allows_quadrature_fallback:
            return False
        assert isinstance(self.solver, LaplaceSolver)
        return len(self.failures) > 0 or not self.solver.has_reference_fit

    def with_quadrature(self) -> "Problem":
        """Return the problem with quadrature in place of the Laplace approximation, or `self` if it cannot switch."""
        if not self._can_switch_to_quadrature:
            return self
        return self.with_options(quadrature_points=FALLBACK_QUADRATURE_POINTS, is_quadrature_fallback=True)

    # Derived problems.

    def with_options(self, **changes: Any) -> "Problem":
        """Return the problem with `changes` to the fields of its `options`."""
        return self._with_new_solver(self.design, self.outcome, self.options._replace(**changes))

    def with_design(self, design: Design) -> "Problem":
        """Return the maximum-likelihood problem for `design`, which has other columns for the same rows."""
        return self._with_new_solver(design, self.outcome, self.options._replace(reml=False))

    def with_data(self, design: Design, outcome: Outcome) -> "Problem":
        """Return the problem for the same models on `design` and `outcome`, such as those of a fold or a replicate."""
        return self._with_new_solver(design, outcome, self.options._replace(reml=self.reml))

    def with_reml(self) -> "Problem":
        """Return this linear mixed problem with REML fits. It reuses the solver's cross-products."""
        assert isinstance(self.solver, LinearMixedSolver)
        return replace(self, solver=self.solver.with_reml())

    def for_exhaustive_search(self, searched_terms: np.ndarray) -> "Problem":
        """Return the problem for a search that varies `searched_terms`, among whose models nesting must hold."""
        return self if self.is_convex else self.with_options(searched_terms=searched_terms)

    def for_stepping(self, batch_size: int) -> "Problem":
        """Return the problem for a search that fits about `batch_size` models per call and needs only statistics."""
        self.solver.estimate_seconds(1, compiled=False)  # fills the solver's caches, so that the copy shares them
        solver = copy.copy(self.solver)
        solver.step_batch_size = batch_size
        return replace(self, solver=solver)

    def _with_new_solver(self, design: Design, outcome: Outcome, options: SolverOptions) -> "Problem":
        solver = create_solver(design, self.family, outcome, options)
        return replace(self, design=design, outcome=outcome, solver=solver, options=options, failures=FailureLog())


def build_problem(formula: str, data: Any, specification: Specification, quasi: bool = False) -> Problem:
    """Return the problem of fitting `formula` to `data`. See `create_problem` for `quasi`."""
    get_model_class(specification.family).bind(specification.link)  # validates both before the data are read
    design = build_design(formula, data, weights=specification.weights, zero_inflation=specification.zero_inflation)
    return create_problem(design, specification, quasi)


def create_problem(design: Design, specification: Specification, quasi: bool = False) -> Problem:
    """Return the problem for `design` and `specification`. With `quasi`, all its models share one dispersion."""
    family = get_model_class(specification.family).bind(specification.link, design.coding.predictor_names)
    outcome = family.read_response(design)
    if not outcome.weights.any():
        raise JaxselError("Every weight is zero.")
    options = SolverOptions(reml=specification.reml, quadrature_points=specification.quadrature_points)
    check_solver_options(design, family, options)
    solver = create_solver(design, family, outcome, options)
    problem = Problem(design=design, family=family, outcome=outcome, solver=solver, options=options)
    if quasi or specification.dispersion is not None or family.capabilities.has_shared_dispersion:
        return problem.with_dispersion(specification.dispersion)
    return problem
