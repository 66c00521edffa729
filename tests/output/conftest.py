import pytest
from matplotlib import pyplot
from output_helpers import add_special_names

import jaxsel


@pytest.fixture(autouse=True)
def close_figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def selection(cement):
    return jaxsel.dredge("y ~ .", cement, extra="Cp", keep=12)


@pytest.fixture
def special_data(table):
    return add_special_names(table)
