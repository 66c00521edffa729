"""The methods by which results repeat their analysis on other rows or responses."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast, runtime_checkable

import pandas as pd

from jaxsel.errors import JaxselError, JaxselWarning, check_count
from jaxsel.fitting.fitted import FittedModel
from jaxsel.fitting.inference.intervals import compute_critical_value
from jaxsel.output import text
from jaxsel.runtime.parallel.scheduler import Resources
from jaxsel.search.cross_validation.folds import CV, read_scheme

if TYPE_CHECKING:
    from jaxsel.analysis.resampling.selectors import Selector
    from jaxsel.results.bootstrap import Bootstrap


@runtime_checkable
class _ModelResult(Protocol):
    """What the mixins need of `jaxsel.Model`. That class inherits from one of them, so it cannot be imported here."""

    _fitted: FittedModel
    selected: bool

    def __init__(self, fitted: FittedModel) -> None: ...

    @property
    def coefficients(self) -> pd.DataFrame: ...


ModelType = TypeVar("ModelType", bound=_ModelResult)


@dataclass(frozen=True, repr=False)
class CrossValidation(text.Printable):
    """An estimate of prediction error.

    Attributes:
        error: The mean loss on held-out rows.
        adjusted: The same, corrected as in `boot::cv.glm` for fitting to fewer rows than there are.
        se: The standard error of `error`, from its variation between the folds.
    """

    error: float
    adjusted: float
    se: float
    notes: tuple[str, ...]

    def _build_text_blocks(self) -> list[text.TextBlock]:
        return [*self.notes, f"error = {self.error:.6g}, adjusted = {self.adjusted:.6g}, se = {self.se:.3g}"]


class ResamplingMixin(ABC):
    """One model repeats its fit. A selection repeats the whole search, and a subset the search that it is from."""

    @abstractmethod
    def _create_selector(self) -> Selector:
        """Return the procedure that chooses among this result's models."""

    def _create_original_selector(self) -> Selector:
        """Return the procedure to repeat, which for a subset is that of the whole selection."""
        return self._create_selector()

    def _get_original_model_names(self) -> list[str]:
        """Return the name of each problem of `_create_original_selector`, or an empty list if they have none."""
        return []

    def _get_chosen_model(self) -> _ModelResult:
        """Return the model that the procedure chose from all rows."""
        return cast(_ModelResult, self)

    def bootstrap(
        self,
        replicates: int = 1000,
        seed: int = 0,
        *,
        method: str | None = None,
        clusters: Any = None,
        average: bool = False,
        max_hours: float = 2,
        progress: bool | None = None,
        executor: Executor | None = None,
    ) -> Bootstrap:
        """Repeat the whole analysis, with any selection, in every replicate.

        Args:
            method: `"case"` draws rows, and `"cluster"` whole clusters. `"residual"` and `"parametric"` draw responses
                from the global model. The default is `"case"`; for mixed models it is `"cluster"`, or `"parametric"`
                if their groups are crossed.
            clusters: A column's name or an array. By default a mixed model's outermost groups.
            average: Each replicate averages its models by their weights, and does not only take its best.

        The other arguments are those of `dredge`.
        """
        from jaxsel.analysis.resampling.bootstrap import run_bootstrap
        from jaxsel.analysis.resampling.bootstrap_summary import collect_replicates
        from jaxsel.analysis.resampling.driver import check_replicates
        from jaxsel.analysis.resampling.samplers import read_sampler
        from jaxsel.results.bootstrap import Bootstrap

        check_replicates(replicates, seed, max_hours)
        selector = self._create_original_selector()
        resources = Resources(progress=progress, executor=executor)
        if average:
            selector.check_average()
        sampler = read_sampler(selector, method, clusters)
        selections = run_bootstrap(
            selector,
            sampler,
            replicate_count=replicates,
            seed=seed,
            average=average,
            resources=resources,
            max_hours=max_hours,
        )
        fitted_replicates = collect_replicates(selector.problems, selections, replicates)
        failed_count = replicates - fitted_replicates.replicate_count
        if failed_count:
            message = f"{failed_count:,} of {replicates:,} replicates could not be fitted, and are left out."
            warnings.warn(message, JaxselWarning, stacklevel=2)
        return Bootstrap(
            fitted_replicates, model_names=self._get_original_model_names(), method=sampler.method, seed=seed
        )

    def cross_validate(
        self, cv: CV | None = None, *, progress: bool | None = None, executor: Executor | None = None
    ) -> CrossValidation:
        """Return the prediction error under `cv`, by default over ten folds.

        A selection is repeated within each fold: nested CV.
        """
        from jaxsel.analysis.resampling.nested_cv import cross_validate

        cv = CV() if cv is None else cv
        if not isinstance(cv, CV):
            raise JaxselError(f"`cross_validate` takes a CV, such as CV(5) or CV('loo'), not {cv!r}.")
        selector = self._create_original_selector()
        scheme = read_scheme(cv, selector.problems)
        model = self._get_chosen_model()
        estimate = cross_validate(selector, model._fitted, scheme, Resources(progress=progress, executor=executor))
        notes = [*estimate.notes, *map(str, text.format_data_notes(*selector.problems))]
        if not selector.is_single_model:
            notes.append("The selection was repeated within each fold.")
        elif model.selected:
            notes.append("This model was selected on the held-out rows too. Cross-validate the selection itself.")
        return CrossValidation(error=estimate.error, adjusted=estimate.adjusted, se=estimate.se, notes=tuple(notes))


class PostSelectionMixin(ResamplingMixin, Generic[ModelType]):
    """Inference that allows for the selection."""

    @property
    @abstractmethod
    def best(self) -> ModelType: ...

    def _get_chosen_model(self) -> _ModelResult:
        return self.best

    def split(self, fraction: float = 0.5, seed: int = 0, *, groups: Any = None) -> ModelType:
        """Repeat the selection on a random `fraction` of the rows, and fit its choice to the others.

        That model's tests and intervals are valid. `groups` is as for `CV`.
        """
        from jaxsel.analysis.resampling.splitting import fit_after_split

        return type(self.best)(fit_after_split(self._create_original_selector(), fraction, groups, seed))

    def simultaneous(self, model: ModelType | None = None, *, level: float = 0.95, seed: int = 0) -> pd.DataFrame:
        """Return PoSI intervals for the slopes of `model`, one of these linear models and by default the best.

        They all cover at once, however the model was chosen. `attrs["width"]` is their half-width in standard errors.
        """
        from jaxsel.analysis.resampling.simultaneous import tabulate_simultaneous_intervals

        compute_critical_value(level)  # validates `level`
        check_count("seed", seed, 0)
        selector = self._create_original_selector()
        model = self.best if model is None else model
        is_candidate = isinstance(model, type(self.best)) and any(
            model._fitted.problem.design is problem.design for problem in selector.problems
        )
        if not is_candidate:
            raise JaxselError("`simultaneous` takes one of this selection's own models, such as selection[1].")
        return tabulate_simultaneous_intervals(selector, model._fitted, model.coefficients, level, seed)
