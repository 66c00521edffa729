"""Write the methods paragraph of a report, which states what was done and no results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jaxsel.design.coding import compute_margins
from jaxsel.design.formula.terms import Formula
from jaxsel.fitting.problem import Problem
from jaxsel.output.text.formatting import format_count
from jaxsel.output.views import AverageView, BootstrapView, ModelView, SearchView, SelectionView, StepsView
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.version import __version__

_CRITERION_NAMES = {
    "AIC": "Akaike's information criterion (AIC)",
    "AICc": "Akaike's information criterion corrected for small samples (AICc)",
    "BIC": "the Bayesian information criterion (BIC)",
    "QAIC": "the quasi-likelihood form of Akaike's information criterion (QAIC)",
    "QAICc": "the quasi-likelihood form of Akaike's information criterion, corrected for small samples (QAICc)",
    "Cp": "Mallows's Cp",
    "adjR2": "adjusted R\N{SUPERSCRIPT TWO}",
    "CV": "cross-validated prediction error",
}
_SELECTION_CAVEAT = "The standard errors and p-values of the selected model do not allow for its selection."
_SOFTWARE_SENTENCE = f"The analysis used jaxsel {__version__}."


def describe_selection_methods(
    selection: SelectionView, best_model: ModelView, average: AverageView | None, bootstrap: BootstrapView | None
) -> Iterator[str]:
    """Yield the sentences on `selection` and its `best_model`, and on any `average` and `bootstrap` of it."""
    yield from _describe_candidates(selection)
    yield from _describe_fitting(selection.problems, is_plural=True)
    yield f"We ranked the models by {_CRITERION_NAMES.get(selection.criterion, selection.criterion)}."
    for note in selection.describe_criterion():
        yield f"{note.rstrip('.')}."
    if selection.has_weights:
        yield _describe_weights(selection)
    if average is not None:
        yield _describe_average(average, selection)
    if bootstrap is not None:
        yield f"We repeated the selection on {bootstrap.replicate_count:,} {bootstrap.method} bootstrap replicates."
    yield from _describe_inference(best_model, possessive="The best model's")
    yield _SOFTWARE_SENTENCE


def describe_model_methods(model: ModelView) -> Iterator[str]:
    """Yield the sentences on how `model` was fitted."""
    yield f"We fitted the model {model.formula}."
    yield from _describe_fitting([model.problem], is_plural=False)
    yield from _describe_inference(model, possessive="Its")
    if model.is_selected:
        yield _SELECTION_CAVEAT
    yield _SOFTWARE_SENTENCE


def describe_stepwise_methods(steps: StepsView) -> Iterator[str]:
    """Yield the sentences on the stepwise search `steps`."""
    model = steps.last_model
    procedure = steps.title[0].lower() + steps.title[1:]
    yield f"We applied {procedure} to the terms of {model.problem.design.formula.format_text()}."
    yield from _describe_fitting([model.problem], is_plural=True)
    yield f"After {format_count(len(steps.path) - 1, 'step')} it stopped at {model.formula}."
    yield from _describe_inference(model, possessive="That model's")
    yield _SELECTION_CAVEAT
    yield _SOFTWARE_SENTENCE


def _describe_candidates(selection: SelectionView) -> Iterator[str]:
    search = selection.search
    if search.method == "list":
        yield f"We compared {format_count(selection.model_count, 'candidate model')}."
        return
    formula = selection.problems[0].design.formula
    global_model = f"the global model {formula.format_text()}"
    if search.method == "subset":
        yield f"We kept the best {format_count(selection.model_count, 'submodel')} of {global_model}."
    elif search.method == "exhaustive":
        yield f"We fitted every admissible submodel of {global_model} ({selection.model_count:,} in all)."
    elif search.method == "bound":
        yield f"We searched the submodels of {global_model} {_describe_bound(search, selection.table_row_count)}"
    else:
        yield f"We searched the submodels of {global_model} {_describe_chains(search)}"
    if search.constraints is not None:
        yield from _describe_constraints(search.constraints, formula)


def _describe_bound(search: SearchView, kept_count: int) -> str:
    outcome = "proved them the best" if search.is_proven else "stopped before it could prove them the best"
    return f"by branch and bound, which kept {kept_count:,} and {outcome}. All results cover those models only."


def _describe_chains(search: SearchView) -> str:
    outcome = "passed" if search.has_converged else "did not pass"
    return (
        f"with {search.chain_count} Markov chains of {search.sweep_count:,} sweeps, which {outcome} the checks of "
        "convergence. Weights and averages are Monte Carlo estimates."
    )


def _describe_constraints(constraints: Constraints, formula: Formula) -> Iterator[str]:
    term_count = len(formula.labels)
    is_margin = compute_margins(formula)
    if is_margin.any():
        yield "An interaction was included only with its lower-order terms."
    fixed_labels = [label for label, is_fixed in zip(formula.labels, constraints.is_fixed) if is_fixed]
    fixed_labels += [term.label for term in formula.random]
    if formula.offsets:
        fixed_labels.append("the offset")
    if fixed_labels:
        yield f"Every model included {', '.join(fixed_labels)}."
    if constraints.min_terms or constraints.max_terms < term_count:
        yield f"Models had from {constraints.min_terms} to {constraints.max_terms} terms."
    if (constraints.requires & ~is_margin).sum() > term_count:  # each term requires itself
        yield "Some terms were included only together with others."
    if constraints.excludes.any():
        yield "Some terms were not allowed in the same model."


def _describe_fitting(problems: Sequence[Problem], is_plural: bool) -> Iterator[str]:
    """Yield the sentences on the model classes of `problems` and on their shared rows."""
    problem = problems[0]
    model_classes = "; or ".join(dict.fromkeys(_describe_model_class(other, is_plural) for other in problems))
    observations = f"{problem.row_count:,} observations"
    if problem.design.dropped_row_count:
        observations += f", after leaving out {problem.design.dropped_row_count:,} with missing values"
    if is_plural:
        yield f"The models were {model_classes} to the same {observations}."
    else:
        yield f"It was {model_classes} to {observations}."
    if (problem.design.weights != 1).any():
        yield "The observations had prior weights."
    if problem.dispersion is not None:
        yield f"Standard errors were scaled by a dispersion (c-hat) of {problem.dispersion:.3g}."


def _describe_model_class(problem: Problem, is_plural: bool) -> str:
    """Return a phrase such as "a linear mixed model, fitted by maximum likelihood" for `problem`."""
    noun = "linear mixed model" if problem.design.random else "linear model"
    phrase = f"{noun}s" if is_plural else noun
    if not problem.capabilities.is_least_squares:
        distribution = problem.family.describe().distribution.replace("_", " ")
        phrase = f"generalised {phrase} ({distribution} family, {problem.link.name} link)"
    article = "" if is_plural else "a "
    return f"{article}{phrase}, fitted by {_describe_estimation_method(problem)}"


def _describe_estimation_method(problem: Problem) -> str:
    method = "maximum quasi-likelihood" if problem.capabilities.has_shared_dispersion else "maximum likelihood"
    if problem.reml:
        return f"restricted {method}"
    if problem.quadrature_points > 1:
        return f"{method} with {problem.quadrature_points}-point adaptive Gauss-Hermite quadrature"
    if problem.design.random and not problem.capabilities.is_least_squares:
        return f"{method} with the Laplace approximation"
    return method


def _describe_weights(selection: SelectionView) -> str:
    prior = ", times its prior probability" if "log_prior" in selection.get_table() else ""
    return (
        f"Each model's weight is proportional to exp(\N{MINUS SIGN}{selection.criterion}/2){prior}, and a term's "
        "importance is the summed weight of the models that contain it."
    )


def _describe_average(average: AverageView, selection: SelectionView) -> str:
    models = format_count(average.model_count, "model")
    if average.model_count < selection.model_count and average.weighting == selection.criterion:
        models = f"the best {models}"
    return (
        f"We averaged {models}, weighted by {average.weighting}, counting an absent coefficient as zero. The "
        "averages' standard errors are unconditional: they include the variation between models, and their 95% "
        "intervals use the normal distribution."
    )


def _describe_inference(model: ModelView, possessive: str) -> Iterator[str]:
    """Yield the sentence on the estimates and tests of `model`, if it is mixed. It starts with `possessive`."""
    if not model.problem.design.random:
        return
    if not model.problem.capabilities.is_least_squares:
        yield (
            f"{possessive} Wald tests and intervals use the t distribution, with Satterthwaite's degrees of freedom "
            "for the working linear model, reduced to allow for the bias of maximum likelihood variances."
        )
    elif model.has_reml_refit():
        yield (
            f"{possessive} coefficients, variances and predictions come from a refit by restricted maximum likelihood "
            "(REML), and its tests and intervals use the t distribution with Satterthwaite's degrees of freedom."
        )
    else:
        yield f"{possessive} tests and intervals use the t distribution with Satterthwaite's degrees of freedom."
