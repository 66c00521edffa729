"""Each family's Fisher information and observed curvature at extreme predictors, against 400-digit arithmetic."""

import mpmath
import numpy as np
import pytest

import jaxsel
from jaxsel.models.links import LINKS
from jaxsel.models.registry import list_model_classes
from jaxsel.runtime.jets import create_variables

FAMILIES = list_model_classes()
DIGITS = 400
MEANS = {
    "identity": lambda eta: eta,
    "log": mpmath.exp,
    "inverse": lambda eta: 1 / eta,
    "sqrt": lambda eta: eta**2,
    "1/mu^2": lambda eta: 1 / mpmath.sqrt(eta),
    "logit": lambda eta: 1 / (1 + mpmath.exp(-eta)),
    "probit": mpmath.ncdf,
    "cloglog": lambda eta: -mpmath.expm1(-mpmath.exp(eta)),
}
PROBABILITY_PREDICTORS = {
    "logit": [-200, -40, 0.3, 40, 200],
    "probit": [-25, -9, 0.3, 9, 25],
    "cloglog": [-79, -40, 0.3, 3.7, 5.5],  # the link holds its hazard at exp(-80), where the information is 0
    "log": [-200, -40, -0.3, -1e-12],
    "identity": [1e-80, 1e-17, 0.3, 1 - 1e-12],
}
AUXILIARY_VALUES = {"negative_binomial": [4.0], "beta": [7.0], "tweedie": [0.6, 1.4]}
# The information on the mean, which for an exponential family is one over the variance.
INFORMATION = {
    "gaussian": lambda mean: 1,
    "binomial": lambda mean: 1 / (mean * (1 - mean)),
    "poisson": lambda mean: 1 / mean,
    "gamma": lambda mean: mean**-2,
    "inverse_gaussian": lambda mean: mean**-3,
    "negative_binomial": lambda mean, alpha: 1 / (mean + alpha * mean**2),
    "beta": lambda mean, phi: phi**2 * (mpmath.psi(1, mean * phi) + mpmath.psi(1, (1 - mean) * phi)),
    "tweedie": lambda mean, dispersion, power: mean**-power / dispersion,
}
LOG_PROBABILITIES = {
    "poisson": lambda y, mean: y * mpmath.log(mean) - mean,
    "negative_binomial": lambda y, mean, alpha: y * mpmath.log(mean) - (y + 1 / alpha) * mpmath.log1p(alpha * mean),
}


def get_extreme_predictors(family, link):
    if family.mean_bounds == (0, 1):
        return np.array(PROBABILITY_PREDICTORS[link.name], float)
    return link.apply(np.array([1e-40, 1e-17, 0.7, 1e17, 1e40]))


@pytest.mark.parametrize(
    ("name", "link_name"), [(name, link) for name in INFORMATION for link in FAMILIES[name].link_names]
)
def test_information_is_exact_at_extreme_predictors(name, link_name):
    family, link, auxiliary = FAMILIES[name], LINKS[link_name], AUXILIARY_VALUES.get(name, [])
    predictors = get_extreme_predictors(family, link)
    with np.errstate(all="ignore"):
        (actual,) = family.bind(link_name).compute_information(np.ones(1), [predictors], auxiliary)
    expected = []
    for eta in predictors:
        with mpmath.workdps(DIGITS):
            mean = MEANS[link_name](mpmath.mpf(eta))
            slope = mpmath.diff(MEANS[link_name], mpmath.mpf(eta))
            expected.append(float(slope**2 * INFORMATION[name](mean, *auxiliary)))
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("name", LOG_PROBABILITIES)
@pytest.mark.parametrize("y", [0, 3])
def test_observed_curvature_of_inflated_counts_is_exact_at_extreme_predictors(name, y):
    auxiliary, logit = AUXILIARY_VALUES.get(name, []), -1.0
    predictors = np.array([-90.0, -40, 0.3, 40, 90])

    def compute_loss(eta):
        extra = MEANS["logit"](mpmath.mpf(logit))
        log_probability = LOG_PROBABILITIES[name](y, mpmath.exp(eta), *auxiliary)
        return -log_probability if y else -mpmath.log(extra + (1 - extra) * mpmath.exp(log_probability))

    jets = create_variables([predictors, np.full(5, logit)], 2)
    with np.errstate(all="ignore"):
        loss = FAMILIES[name].bind("log", ("mean", "zi")).compute_row_loss(np.full(5, 1.0 * y), 1.0, jets, auxiliary)
    with mpmath.workdps(DIGITS):
        expected = [float(mpmath.diff(compute_loss, mpmath.mpf(eta), 2)) for eta in predictors]
    np.testing.assert_allclose(loss.derivative(0, 0), expected, rtol=1e-9, atol=1e-12)


def test_negative_binomial_se_survives_a_huge_fitted_mean():
    rng = np.random.default_rng(28)
    x = rng.lognormal(1, 1.5, 1000)
    y = rng.negative_binomial(0.25, 0.25 / (0.25 + 0.3 * (1 + x) ** 0.8))
    model = jaxsel.fit("y ~ x", {"x": x, "y": y}, family="negative_binomial")
    assert model.coefficients.se["x"] == pytest.approx(0.002772865372, rel=1e-3)  # MASS::glm.nb
