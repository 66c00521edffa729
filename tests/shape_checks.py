"""Check jaxtyping's shapes and dtypes in the calls that the tests make.

jaxtyping's import hook wraps every function, which slows the Taylor arithmetic many times over. This wraps only those
with an array annotation, and checks only those annotations: mypy checks the others. Each test checks a function's first
calls, since the later ones are mostly iterations with the same shapes.
"""

import inspect
import pkgutil
from collections import Counter
from contextlib import suppress
from functools import wraps
from importlib import import_module
from types import FunctionType
from typing import get_args

from beartype import beartype
from jaxtyping import AbstractArray, jaxtyped

MAX_CHECKED_CALLS = 30  # of one function, in one test
call_counts = Counter()


def has_shape(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, AbstractArray):
        return True
    return any(map(has_shape, get_args(annotation)))


def resolve_shape_annotations(function):
    """Evaluate the annotations of `function` in place, keep those with a shape, and return whether there are any."""
    shapes = {}
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    for name, annotation in function.__annotations__.items():
        with suppress(NameError):  # a class that is imported only for mypy
            hint = eval(annotation, namespace) if isinstance(annotation, str) else annotation
            if has_shape(hint):
                shapes[name] = hint
    if shapes:
        function.__annotations__ = inspect.unwrap(function).__annotations__ = shapes
    return bool(shapes)


def add_shape_checks(function):
    checked_function = jaxtyped(function, typechecker=beartype)

    @wraps(function)
    def call(*arguments, **keywords):
        call_counts[function] += 1
        return (checked_function if call_counts[function] <= MAX_CHECKED_CALLS else function)(*arguments, **keywords)

    return call


def install_shape_checks(package):
    """Replace each function and method of `package` that has an array annotation by one that checks it."""
    names = [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    modules = [import_module(name) for name in names if not name.endswith(("__main__", "sklearn"))]
    classes = [
        value
        for module in modules
        for value in vars(module).values()
        if inspect.isclass(value) and value.__module__ == module.__name__
    ]
    checked_functions = {}
    for namespace in [*modules, *classes]:
        for name, value in list(vars(namespace).items()):
            function = value.fget if isinstance(value, property) else value
            if isinstance(function, FunctionType) and resolve_shape_annotations(function):
                if function not in checked_functions:
                    checked_functions[function] = add_shape_checks(function)
                replacement = checked_functions[function]
                setattr(namespace, name, value.getter(replacement) if isinstance(value, property) else replacement)
