"""The dredges that are timed beside R, with their target speedups per model.

A job's capped size, for `--quick`, takes under about a second when warm and is still large enough to be compiled
if the full size is.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.data import join_terms


class Peer(NamedTuple):
    """An R `package`, and a `formula` on the job's data that is small enough for it."""

    package: str
    formula: str
    target_speedup: float


class TableSize(NamedTuple):
    row_count: int = 1000
    predictor_count: int = 100
    group_count: int = 40


_DEFAULT_TABLE_SIZE = TableSize()


@dataclass(frozen=True)
class DredgeJob:
    name: str
    formula: str
    peers: list[Peer]
    options: dict[str, Any] = field(default_factory=dict)
    table_size: TableSize = _DEFAULT_TABLE_SIZE
    tolerance: float = 1e-6  # absolute, on the differences from a peer's log-likelihood and summed weights
    capped_formula: str | None = None  # None if `formula` is small enough
    capped_table_size: TableSize = _DEFAULT_TABLE_SIZE


_GLM_TOLERANCE = 1e-4
_MIXED_TOLERANCE = 5e-3  # R's default optimisers stop slightly before the optimum
_LONG_TOLERANCE = 5e-2

_INTERCEPT = " + (1 | site)"
_CROSSED = " + (1 | site) + (1 | year)"
_NESTED = " + (1 | site/plot)"
_SLOPE = " + (x1 | site)"
_THREE_CROSSED = f"{_CROSSED} + (1 | crew)"
_FOUR_CROSSED = f"{_THREE_CROSSED} + (1 | observer)"
_INTERACTIONS = "(elevation + x2 + f1)^2 + f2 * x3 + I(elevation^2)"


def build_formula(response: str, term_count: int, random_terms: str = "") -> str:
    return f"{response} ~ {join_terms(term_count)}{random_terms}"


def _create_linear_job(name: str, response: str) -> DredgeJob:
    peers = [Peer("MuMIn", build_formula(response, 10), 50_000), Peer("BAS", build_formula(response, 18), 300)]
    return DredgeJob(
        name=name, formula=build_formula(response, 26), capped_formula=build_formula(response, 24), peers=peers
    )


def _create_glm_job(
    name: str, response: str, *, terms: int = 14, capped: int = 14, target: float = 100, **options: str
) -> DredgeJob:
    """Return a job with `terms` terms, or `capped` under `--quick`, whose `target` is the speedup over MuMIn."""
    formula = build_formula(response, terms)
    peers = [Peer("MuMIn", build_formula(response, 9), target)]
    if name == "logistic":
        peers.append(Peer("BAS", formula, 25))
    return DredgeJob(
        name=f"glm-{name}",
        formula=formula,
        capped_formula=build_formula(response, capped),
        peers=peers,
        options=options,
        tolerance=_GLM_TOLERANCE,
    )


def _create_mixed_job(
    name: str, response: str, random_terms: str, family: str = "gaussian", *, terms: int, capped: int, target: float
) -> DredgeJob:
    peer_term_count = 7 if family == "gaussian" else 5
    return DredgeJob(
        name=name,
        formula=build_formula(response, terms, random_terms),
        capped_formula=build_formula(response, capped, random_terms),
        peers=[Peer("MuMIn", build_formula(response, peer_term_count, random_terms), target)],
        options={"family": family},
        tolerance=_MIXED_TOLERANCE,
    )


def _create_extended_job(
    name: str, response: str, random_terms: str, *, peer_terms: int, capped: int, target: float, **options: str
) -> DredgeJob:
    """Return a job with 10 terms for a model that R fits with glmmTMB."""
    return DredgeJob(
        name=f"extended-{name}",
        formula=build_formula(response, 10, random_terms),
        capped_formula=build_formula(response, capped, random_terms),
        peers=[Peer("MuMIn", build_formula(response, peer_terms, random_terms), target)],
        options=options,
        tolerance=_MIXED_TOLERANCE,
    )


def _create_extended_pair(
    name: str, response_template: str, *, capped_mixed: int, target: float = 200, **options: str
) -> list[DredgeJob]:
    """Return a job without and one with a random intercept. `response_template` has a field for the column prefix."""
    response = response_template.format("")
    grouped_response = response_template.format("grouped_")
    shared = {"target": target, **options}
    return [
        _create_extended_job(name, response, "", peer_terms=6, capped=10, **shared),
        _create_extended_job(
            f"{name}-intercept", grouped_response, _INTERCEPT, peer_terms=4, capped=capped_mixed, **shared
        ),
    ]


def _create_long_job(name: str, response: str, random_terms: str, family: str, *, capped: int) -> DredgeJob:
    return DredgeJob(
        name=f"long-{name}",
        formula=build_formula(response, 8, random_terms),
        capped_formula=build_formula(response, capped, random_terms),
        peers=[Peer("MuMIn", build_formula(response, 2, random_terms), 20)],
        options={"family": family},
        table_size=TableSize(row_count=50_000, predictor_count=8, group_count=5000),
        capped_table_size=TableSize(row_count=10_000, predictor_count=8, group_count=1000),
        tolerance=_LONG_TOLERANCE,
    )


_LINEAR_JOBS = [
    _create_linear_job("linear-26", "y"),
    _create_linear_job("linear-26-noise", "noise"),
    DredgeJob(
        name="linear-interactions",
        formula=f"y ~ ({join_terms(7)})^2",
        peers=[Peer("MuMIn", f"y ~ ({join_terms(5)})^2", 1000)],
    ),
    DredgeJob(
        name="linear-100-choose-4",
        formula=build_formula("y", 100),
        capped_formula=build_formula("y", 66),
        peers=[Peer("MuMIn", build_formula("y", 13), 1000)],
        options={"max_terms": 4},
    ),
    DredgeJob(
        name="linear-factors",
        formula=f"y ~ {join_terms(12)} + {join_terms(6, 'f')}",
        peers=[Peer("MuMIn", f"y ~ {join_terms(6)} + {join_terms(3, 'f')}", 1000)],
    ),
]
_GLM_JOBS = [
    _create_glm_job("logistic", "binary", terms=16, target=200, family="binomial"),
    _create_glm_job("poisson", "count", terms=16, target=200, family="poisson"),
    _create_glm_job("negative-binomial", "clumped", capped=13, target=200, family="negative_binomial"),
    _create_glm_job("probit", "binary", capped=13, family="binomial", link="probit"),
    _create_glm_job("cloglog", "binary", capped=13, family="binomial", link="cloglog"),
    _create_glm_job("poisson-identity", "many", family="poisson", link="identity"),
    _create_glm_job("poisson-sqrt", "many", family="poisson", link="sqrt"),
    _create_glm_job("quasipoisson", "clumped", family="quasipoisson"),
    _create_glm_job("gamma", "amount", family="gamma"),
    _create_glm_job("gamma-log", "amount", family="gamma", link="log"),
    _create_glm_job("inverse-gaussian", "wait", family="inverse_gaussian"),
    _create_glm_job("gaussian-log", "amount", family="gaussian", link="log"),
    DredgeJob(
        name="glm-interactions",
        formula=f"binary ~ {_INTERACTIONS} + x4 + x5 + x6 + x7 + x8 + x9 + f3",
        capped_formula=f"binary ~ {_INTERACTIONS} + x4 + x5 + x6 + x7 + x8 + f3",
        peers=[Peer("MuMIn", f"binary ~ {_INTERACTIONS} + x4", 100)],
        options={"family": "binomial"},
        tolerance=_GLM_TOLERANCE,
    ),
]
_MIXED_JOBS = [
    _create_mixed_job("lmm-intercept", "grouped", _INTERCEPT, terms=20, capped=19, target=10_000),
    _create_mixed_job("lmm-crossed", "grouped", _CROSSED, terms=16, capped=15, target=1000),
    _create_mixed_job("lmm-nested", "grouped", _NESTED, terms=16, capped=15, target=1000),
    _create_mixed_job("lmm-slope", "grouped", _SLOPE, terms=12, capped=12, target=200),
    _create_mixed_job("lmm-three", "grouped", _THREE_CROSSED, terms=12, capped=11, target=200),
    _create_mixed_job("glmm-logistic", "grouped_binary", _INTERCEPT, "binomial", terms=13, capped=11, target=500),
    _create_mixed_job("glmm-poisson", "grouped_count", _INTERCEPT, "poisson", terms=13, capped=11, target=500),
    _create_mixed_job("glmm-crossed", "grouped_binary", _CROSSED, "binomial", terms=12, capped=10, target=200),
    _create_mixed_job("glmm-nested", "grouped_binary", _NESTED, "binomial", terms=12, capped=10, target=200),
    _create_mixed_job(
        "glmm-negative-binomial", "grouped_clumped", _INTERCEPT, "negative_binomial", terms=12, capped=10, target=500
    ),
]
_EXTENDED_JOBS = [
    *_create_extended_pair("beta", "{}cover", capped_mixed=9, family="beta"),
    *_create_extended_pair("tweedie", "{}biomass", capped_mixed=7, target=50, family="tweedie"),
    *_create_extended_pair("zi-poisson", "{}sparse_count", capped_mixed=9, family="poisson", zero_inflation="~1"),
    *_create_extended_pair(
        "zi-negative-binomial", "{}sparse_clumped", capped_mixed=8, family="negative_binomial", zero_inflation="~1"
    ),
    *_create_extended_pair(
        "zi-binomial",
        "cbind({0}sparse_successes, 10 - {0}sparse_successes)",
        capped_mixed=9,
        family="binomial",
        zero_inflation="~1",
    ),
    _create_extended_job(
        "zi-crossed",
        "grouped_sparse_clumped",
        _FOUR_CROSSED,
        peer_terms=3,
        capped=7,
        target=50,
        family="negative_binomial",
        zero_inflation="~1",
    ),
]
LONG_JOBS = [
    _create_long_job("lmm-intercept", "grouped", _INTERCEPT, "gaussian", capped=8),
    _create_long_job("lmm-crossed", "grouped", _CROSSED, "gaussian", capped=8),
    _create_long_job("glmm-intercept", "grouped_binary", _INTERCEPT, "binomial", capped=7),
    _create_long_job("glmm-crossed", "grouped_binary", _CROSSED, "binomial", capped=6),
]
JOBS = [*_LINEAR_JOBS, *_GLM_JOBS, *_MIXED_JOBS, *_EXTENDED_JOBS, *LONG_JOBS]
