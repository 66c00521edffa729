"""Resolve R's names for families and links, and suggest the nearest supported method for an unsupported name."""

from __future__ import annotations

from collections.abc import Collection

from jaxsel.errors import JaxselError, create_unsupported_error

_FAMILY_ALIASES = {
    "Gamma": "gamma",
    "inverse.gaussian": "inverse_gaussian",
    "negative.binomial": "negative_binomial",
    "nbinom2": "negative_binomial",
    "beta_family": "beta",
}
# Each key lists names from stats, MASS, glmmTMB, mgcv and brms, separated by spaces.
_FAMILY_ALTERNATIVES = {
    "quasi": "Use 'quasipoisson' or 'quasibinomial', or 'gamma' for a variance proportional to the squared mean",
    "nbinom1": "Use 'quasipoisson', whose variance is also proportional to the mean, or 'negative_binomial'",
    "compois genpois bell": "Use 'quasipoisson', or 'negative_binomial' for overdispersed counts",
    "nb negbin negbinomial glm.nb nbinom nbinom12 geometric": "Use 'negative_binomial', which estimates theta",
    "truncated_poisson truncated_nbinom1 truncated_nbinom2 truncated_compois truncated_genpois hurdle_poisson "
    "hurdle_negbinomial cpois": "The nearest are 'poisson' and 'negative_binomial', with `zero_inflation` for zeros",
    "ziP ziplss zip zinb zero_inflated_poisson zero_inflated_negbinomial zero_inflated_binomial": (
        "Use 'poisson', 'negative_binomial' or 'binomial' with zero_inflation='~ 1'"
    ),
    "betabinomial beta_binomial": "Use 'quasibinomial', or 'binomial' with a random intercept for each row",
    "bernoulli": "Use 'binomial'",
    "betar ordbeta zero_inflated_beta zero_one_inflated_beta": (
        "Use 'beta' for a response strictly between 0 and 1, or 'quasibinomial' if it includes 0 or 1"
    ),
    "tw Tweedie twlss ziGamma hurdle_gamma hurdle_lognormal": "Use 'tweedie', which allows zeros",
    "lognormal": "Use 'gaussian' with the response log(y), or 'gamma' with link='log'",
    "gammals exponential weibull": "Use 'gamma'",
    "t_family scat student skewnormal skew_normal gaulss shash gevlss gumbls cnorm clog bcg mvn mgaussian": (
        "The nearest is 'gaussian', with `weights` or a transformed response"
    ),
    "ocat polr cumulative ordinal multinom multinomial categorical": "Use 'binomial' for two of the classes at a time",
    "cox.ph cox coxph": "Use 'poisson' for the events, with offset(log(time))",
    "gfam": "Fit each response with its own family",
}
_LINK_ALTERNATIVES = {
    "cauchit cauchy probit_approx robit": "The nearest are 'logit' and 'probit'",
    "logistic": "Use 'logit'",
    "loglog": "Use 'cloglog' with successes and failures exchanged",
    "logc": "Use 'log' with successes and failures exchanged",
    "power": "The power links are 'identity', 'sqrt', 'log', 'inverse' and '1/mu^2'",
    "softplus squareplus logm1 log1p logb log10 log2 lambertW": "The nearest is 'log'",
}


def resolve_family_name(name: object, families: Collection[str]) -> str:
    """Return the entry of `families` that `name` or its R alias denotes."""
    canonical_name = _FAMILY_ALIASES.get(str(name), name)
    return _resolve_name("family", canonical_name, families, _FAMILY_ALTERNATIVES)


def resolve_link_name(name: object, links: Collection[str]) -> str:
    """Return the entry of `links` that `name` denotes."""
    return _resolve_name("link", name, links, _LINK_ALTERNATIVES)


def _resolve_name(parameter: str, name: object, supported: Collection[str], alternatives: dict[str, str]) -> str:
    """Return `name`, the value of `parameter`, if it is `supported`. Otherwise raise, citing any of `alternatives`."""
    if isinstance(name, str) and name in supported:
        return name
    alternative_by_name = {
        unsupported_name: alternative
        for unsupported_names, alternative in alternatives.items()
        for unsupported_name in unsupported_names.split()
    }
    function_name, parenthesis, _ = str(name).partition("(")  # R writes a call, such as binomial("probit")
    is_call_without_alternative = bool(parenthesis) and function_name not in alternative_by_name
    if not isinstance(name, str) or is_call_without_alternative:
        raise JaxselError(
            f"The {parameter} {name!r} is not supported: `family` and `link` take names with no arguments, "
            "as in family='binomial', link='probit'."
        )
    default_alternative = f"Choose another `{parameter}`"
    raise create_unsupported_error(parameter, function_name, supported, alternative_by_name, default_alternative)
