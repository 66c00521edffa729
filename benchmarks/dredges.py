"""Time each dredge of `jobs` per model, beside its peers."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import pandas as pd

import jaxsel
from benchmarks.data import simulate_table
from benchmarks.jobs import JOBS, DredgeJob, Peer, TableSize
from benchmarks.measurement import (
    Answer,
    Benchmark,
    Row,
    Settings,
    Timer,
    create_timer,
    format_duration,
    format_warm_and_first,
    time_call,
)
from benchmarks.peers import create_missing_peer_row, create_speedup_row, run_r_script

_COMPARED_MODEL_COUNT = 10  # the rows of the model table that two checkouts must agree on


def run_dredge(formula: str, table: pd.DataFrame, **options: Any) -> jaxsel.Selection:
    """Return `dredge` of `formula` on `table`, after evaluating its table, importance and averaged coefficients."""
    selection = jaxsel.dredge(formula, table, progress=False, **options)
    _ = selection.table, selection.importance(), selection.average().coefficients()
    return selection


def extract_dredge_answer(selection: jaxsel.Selection) -> Answer:
    best_models = selection.table.head(_COMPARED_MODEL_COUNT)
    return {
        "model count": selection.n_models,
        "loglik": best_models["loglik"],
        "importance": selection.importance().sort_index(),
        "coefficients": selection.average().coefficients().select_dtypes("number"),
    }


def create_dredge_timer(formula: str, table: pd.DataFrame, **options: Any) -> Timer:
    return create_timer(partial(run_dredge, formula, table, **options), extract_dredge_answer)


def _simulate_job_table(size: TableSize, seed: int) -> pd.DataFrame:
    return simulate_table(size.row_count, size.predictor_count, seed, size.group_count)


def _sort_interaction(term: str) -> str:
    """Put the variables of `term` in alphabetical order, as MuMIn does."""
    return ":".join(sorted(term.split(":")))


def _compare_with_peer(
    job: DredgeJob, peer: Peer, table: pd.DataFrame, selection: jaxsel.Selection, seconds_per_model: float
) -> Row:
    """Time `peer`, and check its importance for `peer.formula` and its refit of the best model of `selection`."""
    response = run_r_script(
        table, package=peer.package, formula=peer.formula, options=job.options, best=selection.best.formula
    )
    if response is None:
        return create_missing_peer_row(peer.package, peer.target_speedup)

    small_selection = run_dredge(peer.formula, table, **job.options | {"criterion": response["criterion"]})
    importance = small_selection.importance().rename(_sort_interaction)
    peer_importance = pd.Series(response["importance"]).rename(_sort_interaction)
    differences = [*(importance - peer_importance), selection.table.loglik[0] - response["best_loglik"]]
    is_within_tolerance = all(abs(difference) < job.tolerance for difference in differences)
    is_same_answer = small_selection.n_models == response["models"] and is_within_tolerance

    peer_seconds_per_model = response["seconds"] / response["models"]
    speedup = peer_seconds_per_model / seconds_per_model
    details = f"{format_duration(peer_seconds_per_model)} each, {response['models']:,} models"
    measured = f"{speedup:,.0f}x {peer.package} ({details})"
    return create_speedup_row(measured, speedup, peer.target_speedup, is_same_answer)


def _measure_job(job: DredgeJob, seed: int) -> Iterator[Row]:
    """Time `job` on the table of `seed`, after a first call on a different table."""
    first_table = _simulate_job_table(job.table_size, seed + 1)
    table = _simulate_job_table(job.table_size, seed)
    first_seconds = time_call(partial(run_dredge, job.formula, first_table, **job.options), 1).seconds
    seconds, selection = time_call(partial(run_dredge, job.formula, table, **job.options))
    seconds_per_model = seconds / selection.n_models
    times = f"{format_warm_and_first(seconds, first_seconds)}, {format_duration(seconds_per_model)} each"
    yield Row(job=job.name, measured=f"{selection.n_models:,} models in {times}")
    for peer in job.peers:
        yield _compare_with_peer(job, peer, table, selection, seconds_per_model)


def _prepare_job(job: DredgeJob, settings: Settings, stack: ExitStack) -> Timer:
    formula = settings.choose_size(job.formula, job.capped_formula or job.formula)
    table_size = settings.choose_size(job.table_size, job.capped_table_size)
    return create_dredge_timer(formula, _simulate_job_table(table_size, settings.seed), **job.options)


BENCHMARKS = [
    Benchmark(name=job.name, run=partial(_measure_job, job), cases={job.name: partial(_prepare_job, job)})
    for job in JOBS
]
