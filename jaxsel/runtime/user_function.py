"""A wrapper for the functions that users pass as criteria, extras, priors and losses."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsel.runtime.backend import call_in_float64


class UserFunction:
    """A user's function that runs in float64, returns NumPy in place of JAX arrays, and pickles even as a lambda."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function: Callable[..., Any] = function.function if isinstance(function, UserFunction) else function
        functools.update_wrapper(self, self.function, updated=())

    def __call__(self, *arguments: Any) -> Any:
        return convert_to_numpy(call_in_float64(self.function, *arguments))

    def __repr__(self) -> str:
        return repr(self.function)

    def __reduce__(self) -> tuple:
        import cloudpickle

        return _load_function, (cloudpickle.dumps(self.function),)


def _load_function(serialized: bytes) -> UserFunction:
    return UserFunction(pickle.loads(serialized))


def convert_to_numpy(value: Any) -> Any:
    """Return an array-API `value` as a NumPy array, or as a scalar if it has no axes. Other values are unchanged."""
    return np.asarray(value)[()] if hasattr(value, "__array_namespace__") else value
