"""Write api.md from the package's signatures and docstrings: `python docs/api.py`."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import jaxsel
import jaxsel.results
from jaxsel.output.text import Printable
from jaxsel.sklearn import DredgeClassifier, DredgeRegressor

PAGE = Path(__file__).with_suffix(".md")


def prose(docstring: str) -> str:
    """Its sections of arguments and attributes become lists."""
    listed = re.sub(r"^    (\w+): ", r"- `\1`: ", docstring, flags=re.M)
    return re.sub(r"^(Args|Attributes):\n", "", re.sub(r"^ {8}", "  ", listed, flags=re.M), flags=re.M)


def entry(name: str, thing: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if callable(thing) and not (inspect.isclass(thing) and issubclass(thing, Exception | Printable)):
        given = [own for own in inspect.signature(thing).parameters.values() if own.name != "self"]
        yield f"`{name}{inspect.Signature([own.replace(annotation=own.empty) for own in given])}`"
    if docstring := inspect.getdoc(thing):
        yield prose(docstring)


def members(kind: type, described: list[type]) -> dict[str, Any]:
    """The public ones that come from this package, and not from a class that is `described` apart."""
    inherited = {base for other in described if other in kind.__mro__[1:] for base in other.__mro__}
    own = [base for base in kind.__mro__ if base.__module__.startswith("jaxsel") and base not in inherited]
    found = {name: value for base in reversed(own) for name, value in vars(base).items() if not name.startswith("_")}
    kinds = property | cached_property | type(members)
    return {name: found[name] for name in sorted(found) if isinstance(found[name], kinds) and "_request" not in name}


def descendants(kind: type) -> Iterator[type]:
    for child in sorted(kind.__subclasses__(), key=lambda own: own.__name__):
        yield from [child, *descendants(child)]


def page() -> str:
    for module in pkgutil.iter_modules(jaxsel.results.__path__):
        import_module(f"jaxsel.results.{module.name}")
    public = {name: getattr(jaxsel, name) for name in sorted(jaxsel.__all__, key=str.lower) if name != "datasets"}
    classes = [*dict.fromkeys(descendants(Printable))]
    shown = [own for own in classes if own.__name__ in public or not inspect.isabstract(own)]
    results = [own for own in shown if members(own, shown) or is_dataclass(own) or "Attributes:" in str(own.__doc__)]
    parts = [
        "# API reference",
        "`python docs/api.py` writes this page from the docstrings.",
        "## Functions and options",
    ]
    for name, thing in public.items():
        parts += [] if thing in results else entry(name, thing, 3)
    for function in jaxsel.datasets.load, jaxsel.datasets.path:
        parts += entry(f"datasets.{function.__name__}", function, 3)
    for kind in [*results, DredgeRegressor, DredgeClassifier]:
        parts += entry(kind.__name__, kind, 2)
        parts += [f"It is also a `{base.__name__}`." for base in results if base in kind.__mro__[1:]]
        for name, member in members(kind, results).items():
            parts += entry(f"{kind.__name__}.{name}", member, 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
