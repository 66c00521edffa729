import numpy as np
import pytest
from jaxtyping import TypeCheckError

from jaxsel.design.coding import to_indices


def test_a_call_with_the_wrong_shape_fails_in_the_tests():
    with pytest.raises(TypeCheckError, match="parameter 'mask'"):
        to_indices(np.zeros(3, bool))
