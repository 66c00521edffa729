"""Families defined outside the package, each equivalent to a built-in one."""

from scipy import stats

from jaxsel.models.family import POSITIVE_HALF_LINE, Family
from jaxsel.runtime.jets import exp


class LogLinkPoisson(Family):
    """Its loss is not 0 at the response, its mean is unbounded, and it has no identity link."""

    name = "log_link_poisson"
    link_names = ("log",)
    is_discrete = True
    mean_bounds = POSITIVE_HALF_LINE

    def compute_loss(self, y, eta):
        return exp(eta) - eta * y

    def compute_variance(self, mean, dispersion):
        return mean

    def create_distribution(self, mean, size, dispersion):
        return stats.poisson(mean * size)


class UnitVarianceNormal(Family):
    """Its means and responses may be negative."""

    name = "unit_variance_normal"
    link_names = ("identity",)

    def compute_loss(self, y, eta):
        return (eta - y) * (eta - y) * 0.5

    def compute_variance(self, mean, dispersion):
        return 0 * mean + 1

    def create_distribution(self, mean, size, dispersion):
        return stats.norm(mean, size**-0.5)
