"""Matrix products in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from foresail.backend import precision


def test_operands_are_rounded_and_results_are_not():
    """bfloat16 has 8 bits: 1 + 2⁻⁹ becomes 1, and it could not hold the sum 257."""
    inputs, weight = jnp.float32([[1 + 2**-9, 256]]), jnp.float32([[1, 2], [1, 3]])
    result, backpropagate = jax.vjp(precision.multiply_in_bfloat16, inputs, weight)
    np.testing.assert_array_equal(result, [[257, 770]])
    input_gradient, weight_gradient = backpropagate(jnp.float32([[1, 256]]))
    np.testing.assert_array_equal(input_gradient, [[513, 769]])
    np.testing.assert_array_equal(weight_gradient, [[1, 256], [256, 65536]])


@pytest.mark.parametrize(
    ("size", "setting", "expected"),
    [(256, None, True), (128, None, False), (256, "highest", False)],
)
def test_only_large_products_at_the_default_precision_use_it(size, setting, expected, monkeypatch):
    def uses_bfloat16():
        matrix = np.ones((size, size), "f4")
        return "bf16" in str(jax.make_jaxpr(lambda x: precision.multiply(x, x))(matrix))

    monkeypatch.setattr(precision, "has_bfloat16_instructions", lambda: True)
    with jax.default_matmul_precision(setting), precision.allow_bfloat16():
        assert uses_bfloat16() == expected
    assert not uses_bfloat16()
