"""Model selection and multimodel inference on JAX."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxsel.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxsel import datasets as datasets
    from jaxsel.api.arithmetic import akaike_weights as akaike_weights
    from jaxsel.api.arithmetic import average_estimates as average_estimates
    from jaxsel.api.arithmetic import information_criterion as information_criterion
    from jaxsel.api.dredge import dredge as dredge
    from jaxsel.api.dredge_each import dredge_each as dredge_each
    from jaxsel.api.fit import compare as compare
    from jaxsel.api.fit import fit as fit
    from jaxsel.api.lrt import lrt as lrt
    from jaxsel.api.shrink import shrink as shrink
    from jaxsel.api.simulate import simulate as simulate
    from jaxsel.api.step import step as step
    from jaxsel.data.files import read_table as read_table
    from jaxsel.errors import JaxselError as JaxselError
    from jaxsel.errors import JaxselWarning as JaxselWarning
    from jaxsel.results.average import Average as Average
    from jaxsel.results.model import Model as Model
    from jaxsel.results.selection import Selection as Selection
    from jaxsel.runtime.backend import enable_disk_cache as enable_disk_cache
    from jaxsel.search.cross_validation.folds import CV as CV

# Names load on first use, so that `jaxsel --help` waits for neither pandas nor JAX.
_MODULE_OF_NAME = {
    "Average": "results.average",
    "JaxselError": "errors",
    "JaxselWarning": "errors",
    "Model": "results.model",
    "Selection": "results.selection",
    "dredge": "api.dredge",
    "compare": "api.fit",
    "step": "api.step",
    "CV": "search.cross_validation.folds",
    "simulate": "api.simulate",
    "dredge_each": "api.dredge_each",
    "lrt": "api.lrt",
    "shrink": "api.shrink",
    "akaike_weights": "api.arithmetic",
    "average_estimates": "api.arithmetic",
    "information_criterion": "api.arithmetic",
    "enable_disk_cache": "runtime.backend",
    "fit": "api.fit",
    "read_table": "data.files",
}
__all__ = [*_MODULE_OF_NAME, "datasets"]


def __getattr__(name: str) -> Any:
    if name == "datasets":
        return import_module("jaxsel.datasets")
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module 'jaxsel' has no attribute {name!r}")
    return getattr(import_module(f"jaxsel.{_MODULE_OF_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
