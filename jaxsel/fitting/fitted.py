"""One fitted model of a problem."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jaxsel.fitting.problem import Problem
from jaxsel.solvers.fits import FitBatch, Status
from jaxsel.solvers.linear_mixed.satterthwaite import VarianceProbes, probe_linear_fit, probe_working_model
from jaxsel.solvers.linear_mixed.solver import LinearMixedSolver


@dataclass(frozen=True)
class FittedModel:
    """The model of `problem` with `terms`. It is fitted on first use.

    With `has_reml_inference`, a linear mixed model that is ranked by ML takes its estimates and tests from REML.
    """

    problem: Problem
    terms: Int[np.ndarray, " terms"]
    has_reml_inference: bool = True

    @cached_property
    def fits(self) -> FitBatch:
        """The fit, as a batch of one model."""
        return self.problem.fit_one(self.terms)

    @property
    def formula(self) -> str:
        return self.problem.design.formula.format_text(self.terms)

    @property
    def supports_inference(self) -> bool:
        """Whether the fit has a positive error variance: it is not perfect, short of rows or failed."""
        return bool(self.fits.status[0] < Status.PERFECT_FIT)

    # Estimates.

    @property
    def columns(self) -> Int[np.ndarray, " slots"]:
        """The design's columns that the coefficients belong to."""
        return self.fits.estimates.columns[0]

    @property
    def standardized_coefficients(self) -> Float[np.ndarray, " slots"]:
        """The coefficients of the standardised `columns`, with the response's mean in the intercept."""
        return self.fits.estimates.coef[0] + self.problem.scaling.response_shift * (self.columns == 0)

    @property
    def auxiliary_parameters(self) -> list[np.ndarray]:
        """The family's auxiliary parameters or, if it has none, the dispersion. Each is an array of length 1."""
        return self.fits.estimates.auxiliary_parameters

    @property
    def loss_parameters(self) -> list[np.ndarray]:
        """The auxiliary parameters that the family's loss takes. They exclude a profiled dispersion."""
        return self.auxiliary_parameters if self.problem.family.auxiliary else []

    @property
    def dispersion(self) -> float:
        """The factor on the family's variance function."""
        return 1.0 if self.problem.family.auxiliary else float(self.fits.estimates.dispersion[0])

    # Values at the design's rows, given any conditional modes.

    @cached_property
    def predictors(self) -> list[Float[np.ndarray, " rows"]]:
        """The linear predictors, in the order of the family's `predictors`."""
        return self.problem.compute_predictors(self.fits)

    @cached_property
    def components(self) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
        """The mean without any extra zeros, and the probability of an extra zero."""
        with np.errstate(all="ignore"):
            return self.problem.family.compute_components(self.predictors)

    @property
    def mean(self) -> Float[np.ndarray, " rows"]:
        """The mean of the response, as a new array."""
        with np.errstate(all="ignore"):
            return np.array(self.problem.family.compute_mean(self.predictors))

    @cached_property
    def information(self) -> Float[np.ndarray, "predictors rows"]:
        """Each row's Fisher information on each predictor."""
        outcome = self.problem.outcome
        with np.errstate(all="ignore"):
            unit_information = self.problem.family.compute_information(
                outcome.trials, self.predictors, self.loss_parameters
            )
            return np.nan_to_num(outcome.weights * np.array(unit_information) / self.dispersion)

    # Degrees of freedom.

    @property
    def residual_df(self) -> int:
        """The residual degrees of freedom."""
        return self.problem.row_count - int(self.fits.rank[0])

    @property
    def test_df(self) -> int | float:
        """The degrees of freedom of a t test. As in R, they are infinite if the dispersion is known.

        A mixed model has no single value, and also gives infinity: use `compute_contrast_df`.
        """
        return self.residual_df if self.problem.estimates_dispersion else np.inf

    def compute_contrast_df(self, contrasts: Float[np.ndarray, "contrasts slots"]) -> Float[np.ndarray, " contrasts"]:
        """Return the degrees of freedom of the t test of each of `contrasts` of the standardised coefficients."""
        if not self.problem.design.random or not self.supports_inference:
            return np.full(len(contrasts), float(self.test_df))
        return self.variance_probes.compute_df(self.variance_probes.compute_variances(contrasts))

    @cached_property
    def variance_probes(self) -> VarianceProbes:
        """A mixed model's covariances at perturbed variance parameters, for Satterthwaite's degrees of freedom."""
        if isinstance(self.problem.solver, LinearMixedSolver):
            return probe_linear_fit(self.problem.solver, self.fits)
        return self.probe_variances(self.information[0])

    def probe_variances(self, information: Float[np.ndarray, " rows"]) -> VarianceProbes:
        """Probe a GLMM's working linear model, in which each row has this `information` on the mean's predictor."""
        problem = self.problem
        entries = self.fits.estimates.factor_entries
        assert entries is not None
        is_used = problem.outcome.weights > 0
        x = problem.scaling.standardize(problem.design.x[is_used])[:, self.columns]
        return probe_working_model(
            structure=problem.structure,
            entries=entries[0],
            x=x * problem.design.coding.is_mean_column[self.columns],
            weights=information[is_used] * (problem.dispersion or 1),  # a c-hat scales the fit only afterwards
            has_dispersion=bool(problem.profiles_dispersion or problem.family.auxiliary or problem.dispersion),
            max_df=self.residual_df,
        )

    # ML and REML.

    @property
    def for_inference(self) -> "FittedModel":
        """The fit whose estimates, tests and predictions are reported: this one, or its REML refit."""
        needs_refit = self.has_reml_inference and self.problem.is_linear_mixed and not self.problem.reml
        return self._reml_refit if needs_refit and self.supports_inference else self

    @cached_property
    def _reml_refit(self) -> "FittedModel":
        return replace(self, problem=self.problem.with_reml())

    def refit_by_ml(self) -> "FittedModel":
        """Return the maximum-likelihood fit, which unlike a REML fit is comparable across fixed effects."""
        if not self.problem.reml:
            return self
        return FittedModel(problem=self.problem.with_design(self.problem.design), terms=self.terms)
