"""Each family's likelihood and derivatives, against SciPy and JAX's own differentiation."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from scipy import special, stats

import jaxsel
from jaxsel.models.registry import list_model_classes
from jaxsel.runtime.jets import create_variables
from jaxsel.runtime.special import log_gamma, log_normal_cdf, stirling_error

# JAX takes long to differentiate the beta's series, so `log_gamma` is compared with SciPy instead.
FAMILIES = {name: family for name, family in list_model_classes().items() if not name.startswith(("quasi", "beta"))}


@pytest.mark.parametrize(("name", "link"), [(name, link) for name in FAMILIES for link in FAMILIES[name].link_names])
def test_jet_derivatives_equal_those_of_jax(name, link):
    model = FAMILIES[name].bind(link)
    y = np.array([0.3])
    eta = model.link.apply(np.array([0.6]))
    auxiliary = list(np.array([[0.7], [1.4]])[: len(model.auxiliary)])
    jet = model.compute_loss(y, *create_variables([eta, *auxiliary], 3))

    def compute_loss(eta, *auxiliary):
        return model.compute_loss(y, eta[None], *(value[None] for value in auxiliary))[0]

    mixed_orders = [(1,), (0, 1), (0, 0, 1), (1, 1)] if auxiliary else []
    with jax.enable_x64(True):
        for order in [(0,), (0, 0), (0, 0, 0), *mixed_orders]:
            derivative = compute_loss
            for variable in order:
                derivative = jax.jacfwd(derivative, variable)
            expected = jax.jit(derivative)(eta[0], *(value[0] for value in auxiliary))
            assert_close(jet.derivative(*order), np.array([expected]), 1e-9, 1e-12)


def test_log_gamma_has_scipys_derivatives():
    x = np.r_[np.geomspace(1e-8, 1e9, 60), 9.999, 10]
    jet = log_gamma(create_variables([x], 3)[0])
    assert_close(jet.value, special.gammaln(x), 1e-13, 1e-13)
    for order in range(3):
        assert_close(jet.derivative(*[0] * (order + 1)), special.polygamma(order, x), 1e-11)


def test_special_functions_hold_in_their_tails():
    x = np.array([-300, -12.1, -11.9, -1, 0.5, 7])
    assert_close(log_normal_cdf(x), special.log_ndtr(x), 1e-12, 1e-16)
    x = np.array([1e-3, 0.5, 9.9, 10.1, 300])
    assert_close(stirling_error(1 / x), special.gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2, 1e-9)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("negative ~ x", "poisson", r"-1 in row 3 .* negative"),
        ("part ~ x", "negative_binomial", r"0.5 in row 2 .* whole"),
        ("part ~ x", "binomial", r"0.5 in row 2 .* `weights`"),
        ("count ~ x", "binomial", r"3 in row 4 .* cbind"),
        ("cbind(count, 2 - count) ~ x", "binomial", r"3 and -1 in row 4 .* exceed"),
        ("cbind(part, 2) ~ x", "binomial", r"0.5 and 2 in row 2 .* whole"),
        ("answer ~ x", "binomial", r"'maybe' in row 5 .* two classes"),
        ("count ~ x", "gamma", r"0 in row 1 .* above 0"),
        ("answer ~ x", "poisson", "one column of numbers"),
        ("I(0 * count) ~ x", "poisson", "constant"),
    ],
)
def test_an_impossible_response_is_an_error_with_its_row_and_value(formula, family, message):
    data = {
        "x": [1, 2, 3, 4, 5],
        "negative": [1, 2, -1, 0, 1],
        "part": [0, 0.5, 1, 1, 0],
        "count": [0, 1, 1, 3, 2],
        "answer": ["no", "yes", "yes", "no", "maybe"],
    }
    with pytest.raises(jaxsel.JaxselError, match=message):
        jaxsel.fit(formula, data, family=family)


def test_every_spelling_of_a_binomial_response_agrees():
    rng = np.random.default_rng(0)
    groups = pd.DataFrame({"x": rng.normal(size=12), "n": rng.integers(3, 9, 12)})
    groups["k"] = rng.binomial(groups.n, special.expit(groups.x))
    single = groups.loc[groups.index.repeat(groups.n)]
    single = single.assign(yes=single.groupby(level=0).cumcount() < single.k)
    single["word"] = np.where(single.yes, "present", "absent")
    counted = jaxsel.fit("cbind(k, n - k) ~ x", groups, family="binomial")
    assert counted.loglik == pytest.approx(stats.binom.logpmf(groups.k, groups.n, counted.predict().estimate).sum())
    for response in ["k / n", "round(k / n, 2)"]:
        model = jaxsel.fit(f"{response} ~ x", groups, family="binomial", weights="n")
        assert model.loglik == pytest.approx(counted.loglik)
    for response in ["yes", "word", "I(1 * yes)"]:
        assert_close(jaxsel.fit(f"{response} ~ x", single, family="binomial").coefficients, counted.coefficients, 1e-6)
