import jax
import jax.numpy as jnp
import numpy as np
import optax

from foresail.ops.soap import make_soap


def minimize_loss(optimizer, compute_loss, parameters, step_count):
    def run_step(carry, _):
        updates, state = optimizer.update(jax.grad(compute_loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    carry = (parameters, optimizer.init(parameters))
    return jax.lax.scan(run_step, carry, length=step_count)[0][0]


def test_vectors_and_long_axes_get_adam():
    parameters = {"bias": jnp.array([1.0, -2.0]), "wide": jnp.linspace(1, 2, 600)[None]}

    def compute_loss(parameters):
        return sum((x**4).sum() for x in parameters.values())

    optimizers = (make_soap(0.01), optax.adam(0.01, b2=0.99))
    actual, expected = (minimize_loss(x, compute_loss, parameters, 40) for x in optimizers)
    for name in parameters:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4)


def test_correlated_inputs_slow_adam_but_not_soap():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(64, 1)) + 0.02 * generator.normal(size=(64, 6))
    solution = generator.uniform(-1, 1, (6, 3))

    def compute_loss(weight):
        return ((inputs @ (weight - solution)) ** 2).mean()

    soap_error, adam_error = (
        abs(minimize_loss(x, compute_loss, jnp.zeros((6, 3)), 2000) - solution).max()
        for x in (make_soap(0.02), optax.adam(0.02, b2=0.99))
    )
    assert soap_error < 0.01 < 0.03 < adam_error


def test_a_zero_gradient_changes_nothing():
    result = minimize_loss(make_soap(0.1), lambda x: 0 * x.sum(), jnp.ones((3, 2)), 20)
    np.testing.assert_array_equal(result, 1)
