"""R functions that formulas cannot call, and the nearest method that jaxsel has for each."""

from __future__ import annotations

from jaxsel.design.formula.functions import FUNCTIONS
from jaxsel.design.formula.syntax import Call, Node, walk
from jaxsel.errors import JaxselError, create_unsupported_error

_COMPUTE_COLUMN = "Compute the variable as a column of the data"
# Each key lists function names, separated by spaces.
_ALTERNATIVES = {
    "s lo ns bs rcs lsp pspline nsk cr cc pb ps smooth.spline loess gp mSpline bSpline pol fp": (
        "For a curve, use poly(x, 3), or add a spline basis to the data as columns"
    ),
    "te ti t2 polym": "For a surface, use poly(x, 2) * poly(z, 2)",
    "Surv Surv2 Hist cens tt": (
        "For survival times, fit a Poisson model of the events with offset(log(time)), or a gamma model if none is "
        "censored"
    ),
    "strata strat": "Add the stratum as a factor, or as a random term (1 | g)",
    "Error cluster frailty frailty.gamma frailty.gaussian re random gr mm": "Use a random term, such as (1 | a/b)",
    "us": "Write (x | g), whose covariance is unstructured",
    "diag homdiag": "Write (x || g), whose effects are uncorrelated",
    "cs homcs": "For compound symmetry use (1 | g) + (1 | g:f), and for a curve poly(x, 3)",
    "ar1 hetar1 ar ma arma ou toep homtoep mat gau rr propto equalto corAR1 corCompSymm": (
        "The nearest covariance structures are (1 | g), (x | g) and (x || g)"
    ),
    "C contrasts contr.sum contr.poly contr.helmert contr.treatment contr.SAS reorder fct_relevel": (
        "Factors have treatment contrasts. Use factor(x, levels = ...) or relevel() to choose the reference level"
    ),
    "ordered as.ordered mo": "Use factor(x, levels = ...) for treatment contrasts, or poly() of a numeric score",
    "interaction paste paste0": "Write an interaction as a:b",
    "cut findInterval ntile cut2": "Use nested ifelse() calls, or compute the classes as a column of the data",
    "as.character as_factor droplevels dummy": "Use factor(x)",
    "as.integer as.double": "Use as.numeric(x), with trunc() for whole numbers",
    "as.logical": "Use I(x != 0)",
    "is.na complete.cases na.omit": "Rows with missing values are left out. Compute an indicator column instead",
    "logit": "Use qlogis(p)",
    "expit invlogit inv.logit": "Use plogis(x)",
    "ln logb": "Use log(x), or log(x, base)",
    "signif": "Use round(x, digits)",
    "var std": "Use sd(x), whose divisor is n - 1",
    "center standardize rescale stdize": "Use scale(x), with `center` and `scale`",
    "quantile weighted.mean range IQR mad sum": "The summaries are mean(), median(), sd(), min() and max()",
    "if_else case_when switch": "Use ifelse(test, yes, no)",
    "xor": "Use a != b",
    "seq seq_len": "Use 1:n or c()",
    "trials": "Write the response as cbind(successes, failures)",
    "weights": "Use the `weights` argument",
    "Q": "Put the column's name in `backticks`",
    "zi": "Add zi() to the right side as a term of its own, as in y ~ x + zi(z)",
    "&& ||": "Use & and |, which work row by row",
    "~": "A formula has one ~",
    # These resemble a supported name, but are not typing errors.
    "atan2 cospi sinpi tanpi dlogis rlogis rbind levels nlevels is.factor is.numeric pmin.int pmax.int cummin cummax "
    "lag lead diff rank sort rev factorial numFactor pexp qexp dexp rexp": _COMPUTE_COLUMN,
}
_ALTERNATIVE_BY_NAME = {name: alternative for names, alternative in _ALTERNATIVES.items() for name in names.split()}


def check_functions(node: Node) -> None:
    """Raise `JaxselError` if the expression `node` calls a function that is not in `FUNCTIONS`."""
    for part in walk(node):
        if isinstance(part, Call) and part.function not in FUNCTIONS:
            raise _create_function_error(part.function)


def _create_function_error(function: str) -> JaxselError:
    package, _, name = function.rpartition("::")
    if package and name in FUNCTIONS:
        return JaxselError(f"The package prefix in {function}() is not supported. Write {name}().")
    supported = [name for name in FUNCTIONS if name[0].isalpha()]
    return create_unsupported_error("function", name, supported, _ALTERNATIVE_BY_NAME, _COMPUTE_COLUMN)
