"""Replace the Laplace approximation by quadrature, for a whole analysis, once it has no maximum for some model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from jaxsel.errors import JaxselError
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.problem import Problem
from jaxsel.solvers.failures import FailureLog
from jaxsel.solvers.fits import Status

Result = TypeVar("Result")


def run_with_quadrature_fallback(run: Callable[..., Result], *problems: Problem) -> Result:
    """Return `run(*problems)`, or run it again by quadrature if the Laplace approximation fails for any model.

    The problems that `run` receives have logged no earlier failure.
    """
    problems = tuple(replace(problem, failures=FailureLog()) if problem.failures else problem for problem in problems)

    def needs_quadrature() -> bool:
        return any(problem.needs_quadrature for problem in problems)

    try:
        if not needs_quadrature():
            result = run(*problems)
            if not needs_quadrature():
                return result
    except JaxselError:
        if not needs_quadrature():
            raise
    return run(*(problem.with_quadrature() for problem in problems))


def analyze_with_quadrature_fallback(analyze: Callable[[FittedModel], Result], model: FittedModel) -> Result:
    """Return `analyze(model)`, which may fit other models, under `run_with_quadrature_fallback`."""

    def run(problem: Problem) -> Result:
        return analyze(_with_problem(model, problem))

    return run_with_quadrature_fallback(run, model.problem)


def align_approximations(models: Sequence[FittedModel]) -> list[FittedModel]:
    """Return `models`, refitted by quadrature if any of them needs it or has it, so that they are comparable."""
    if not any(map(_requires_quadrature, models)):
        return list(models)
    return [_with_problem(model, model.problem.with_quadrature()) for model in models]


def _with_problem(model: FittedModel, problem: Problem) -> FittedModel:
    """Return the model with the terms of `model` in `problem`, keeping its cached fit if `problem` is unchanged."""
    return model if problem is model.problem else replace(model, problem=problem)


def _requires_quadrature(model: FittedModel) -> bool:
    """Return whether the Laplace approximation fails for `model`, or has been replaced for its problem."""
    if model.problem.allows_quadrature_fallback:
        return bool(model.fits.status[0] == Status.FAILED)
    return model.problem.options.is_quadrature_fallback
