"""Test one model against another."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import asdict, replace

from jaxsel.analysis.nested_comparison import compare_nested_models
from jaxsel.errors import JaxselError
from jaxsel.fitting.inference.likelihood_ratio import resolve_test_name
from jaxsel.fitting.quadrature_fallback import align_approximations
from jaxsel.output import text
from jaxsel.results.model import Model
from jaxsel.results.steps import NestedTest
from jaxsel.runtime.parallel.scheduler import Resources


def lrt(
    smaller: Model,
    larger: Model,
    test: str | None = None,
    *,
    replicates: int | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> NestedTest:
    """Test a fitted model against a larger one that contains it.

    Args:
        test: `"LRT"` refers the likelihood ratio to the chi-squared distribution, and `"F"` gives an F test. The
            default is `"LRT"`, except that mixed models that differ only in fixed effects take the F test's p-value.
        replicates: The likelihood ratio's p-value comes from this many responses drawn from the smaller model. It
            then holds for few rows or groups, and for a variance on its boundary.
        seed: For `replicates`, as are `progress` and `executor`. The default is 0.
    """
    if not (isinstance(smaller, Model) and isinstance(larger, Model)):
        raise JaxselError("`lrt` takes two fitted models, such as those that `fit` returns.")
    smaller_fit, larger_fit = align_approximations([smaller._fitted, larger._fitted])
    test_name = resolve_test_name("LRT" if test is None else test, larger_fit.problem)
    options = {"seed": seed, "progress": progress, "executor": executor}
    if replicates is None and (unused := [f"`{name}`" for name, value in options.items() if value is not None]):
        raise JaxselError(f"Without `replicates` nothing is simulated, so `lrt` cannot use {', '.join(unused)}.")
    if replicates is not None and test_name == "F":
        raise JaxselError("`replicates` is for test='LRT'.")

    result = compare_nested_models(
        smaller_fit,
        larger_fit,
        test_name,
        is_default_test=test is None,
        replicates=replicates,
        seed=seed or 0,
        resources=Resources(progress=progress, executor=executor),
    )
    notes = (*result.notes, *map(str, text.format_data_notes(smaller_fit.problem, larger_fit.problem)))
    if smaller.selected or larger.selected:
        notes = (text.SELECTED_MODEL_NOTE, *notes)
    return NestedTest(**asdict(replace(result, notes=notes)))
