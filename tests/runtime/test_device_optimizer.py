"""The BFGS loop that compiled kernels share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel.runtime.optimize.device import minimize_bfgs


def test_each_problem_reaches_its_minimum_or_its_bound_and_keeps_its_cache():
    unconstrained_minimum = np.array([[0.5, -0.3], [0.4, -0.6]])  # (parameters, problems)
    lower = np.array([[-np.inf], [0.0]])

    def compute_gradient(point, evaluation_count):
        gradient = jnp.sinh(point - unconstrained_minimum)
        return jnp.where((point <= lower) & (gradient > 0), 0, gradient), evaluation_count + 1

    with jax.enable_x64(True):
        start = jnp.zeros((2, 2))
        inverse_hessian = jnp.stack([jnp.eye(2)] * 2, axis=2)
        result = minimize_bfgs(compute_gradient, start, inverse_hessian, lower, np.array(1e-14), jnp.zeros((1, 2)))

    np.testing.assert_allclose(result.point, np.maximum(unconstrained_minimum, lower), atol=1e-6)
    assert (np.asarray(result.cache) > 1).all()
