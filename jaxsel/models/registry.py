"""Find model classes by name. A module of this package registers its classes by listing them in `MODEL_CLASSES`."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from jaxsel import models
from jaxsel.models.names import resolve_family_name
from jaxsel.models.protocol import ModelClass


@cache
def list_model_classes() -> dict[str, ModelClass]:
    """Return the registered model classes by name."""
    modules = (import_module(f"{models.__name__}.{module.name}") for module in pkgutil.iter_modules(models.__path__))
    return {model_class.name: model_class for module in modules for model_class in getattr(module, "MODEL_CLASSES", ())}


def get_model_class(family: Any) -> ModelClass:
    """Return `family` if it is a model class, or else the class with that name or R alias."""
    if not isinstance(family, str) and isinstance(family, ModelClass):
        return family
    model_classes = list_model_classes()
    return model_classes[resolve_family_name(family, model_classes)]
