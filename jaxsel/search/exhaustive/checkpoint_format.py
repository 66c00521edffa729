"""Version 1 of the checkpoint format, which docs/scaling.md describes.

Every key is a literal and is mapped to its field explicitly, so that renaming or reordering a field cannot change
the format.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel.fitting.averaging.moments import Marginals, Moments
from jaxsel.search.accumulator import Mixture, Ranking, SearchAccumulator
from jaxsel.search.candidates.sets import BlockShape
from jaxsel.search.exhaustive.plan import ChunkLayout

FORMAT_NAME = "jaxsel checkpoint"
FORMAT_VERSION = 1


def encode_layout(layout: ChunkLayout) -> dict[str, Any]:
    """Return the header entries that store `layout`."""
    shape = layout.shape
    return {
        "shape": {"depths": shape.depths, "may_be_free": shape.may_be_free, "priority": shape.priority},
        "sizes": list(layout.sizes.items()),
    }


def decode_layout(header: dict[str, Any]) -> ChunkLayout:
    """Return the layout that is stored in `header`."""
    shape = BlockShape(
        depths=header["shape"]["depths"],
        may_be_free=np.array(header["shape"]["may_be_free"], bool),
        priority=np.array(header["shape"]["priority"]),
    )
    return ChunkLayout(shape=shape, sizes=dict(header["sizes"]))


def encode_accumulator(accumulator: SearchAccumulator | None, basis: np.ndarray) -> dict[str, Any]:
    """Return the arrays that store `accumulator`, whose averaged coefficients are in `basis`."""
    if accumulator is None:
        return {}
    ranking = accumulator.ranking
    arrays = {
        "members": ranking.term_indices,
        "score": ranking.score,
        "loglik": ranking.loglik,
        "df": ranking.df,
        "status": ranking.status,
        "statuses": accumulator.status_counts,
    }
    if accumulator.mixture is None:
        return arrays
    moments = accumulator.mixture.moments
    marginals = moments.marginals
    return arrays | {
        "log_weight": accumulator.mixture.log_weight,
        "importance": accumulator.mixture.importance,
        "marginals": np.array([marginals.present_weight, marginals.absent_weight, marginals.mean, marginals.variance]),
        "basis": basis,
        "mean": moments.mean,
        "cov": moments.cov,
        "null": moments.null_projector,
        "spread": moments.auxiliary_parameters,
    }


def decode_accumulator(arrays: dict[str, Any], basis: np.ndarray) -> SearchAccumulator | None:
    """Return the accumulator in `arrays` with its averaged coefficients in `basis`, or None if there is none yet."""
    if "statuses" not in arrays:
        return None
    ranking = Ranking(
        term_indices=arrays["members"],
        score=arrays["score"],
        loglik=arrays["loglik"],
        df=arrays["df"],
        status=arrays["status"],
    )
    mixture = _decode_mixture(arrays, basis) if "log_weight" in arrays else None
    return SearchAccumulator(ranking=ranking, mixture=mixture, status_counts=arrays["statuses"])


def _decode_mixture(arrays: dict[str, Any], basis: np.ndarray) -> Mixture:
    mean = arrays["mean"]
    cov = arrays["cov"]
    if not np.array_equal(arrays["basis"], basis):  # another machine's basis may differ by signs or a rotation
        change_of_basis = np.linalg.solve(arrays["basis"].T, basis.T).T
        mean = change_of_basis @ mean
        cov = change_of_basis @ cov @ change_of_basis.T
    present, absent, conditional_mean, conditional_variance = arrays["marginals"]
    moments = Moments(
        marginals=Marginals(
            present_weight=present, absent_weight=absent, mean=conditional_mean, variance=conditional_variance
        ),
        mean=mean,
        cov=cov,
        null_projector=arrays["null"][()],
        auxiliary_parameters=arrays["spread"],
    )
    return Mixture(log_weight=float(arrays["log_weight"]), importance=arrays["importance"], moments=moments)
