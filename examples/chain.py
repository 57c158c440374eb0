"""The chain experiment of Buckman et al. 2018, with foresail's own candidates and weights.

    python examples/chain.py [--out chain.png]

States 0 to 100 form a chain. A step has reward -1, and leaving the last state 100, so V(s) = s.
Tables of values learn from one-step targets (TD), or from targets expanded through a model that is
exact or that jumps to a random state one time in ten.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from foresail.ops.expansion import compute_candidate_targets, compute_horizon_weights

STATES, TABLES, HORIZON, UPDATES, TRIALS = 101, 8, 5, 20_000, 10
ABSORBED = STATES


def step(state):
    """The true reward and next state."""
    reward = jnp.where(state < STATES - 1, -1.0, jnp.where(state == STATES - 1, 100.0, 0.0))
    return reward, jnp.minimum(state + 1, ABSORBED)


def compute_target(tables, state, jumps, weighting):
    """A target for each table. `jumps` [HORIZON, rollouts] holds wrong next states, or -1."""
    reward, state = step(jnp.full(jumps.shape[1], state))
    rewards, states = [reward], [state]
    for jump in jumps:
        reward, next_state = step(states[-1])
        rewards.append(reward)
        states.append(jnp.where((jump >= 0) & (states[-1] != ABSORBED), jump, next_state))
    rewards, values = jnp.stack(rewards)[..., None], tables[jnp.stack(states)]
    candidates = compute_candidate_targets(
        rewards, jnp.ones(HORIZON + 1), values, jnp.zeros(HORIZON + 1)
    )
    candidates = candidates.reshape(HORIZON + 1, -1, 1)
    return (compute_horizon_weights(candidates, weighting) * candidates.mean(axis=1)).sum()


def run_trial(key, weighting, noise):
    """The squared error of the mean table after each update."""
    table_key, state_key, error_key, jump_key = jax.random.split(key, 4)
    tables = jax.random.randint(table_key, (STATES + 1, TABLES), 0, STATES).at[ABSORBED].set(0)
    shape = (UPDATES, TABLES, HORIZON, TABLES if noise else 1)
    is_jump = jax.random.uniform(error_key, shape) < noise
    jumps = jnp.where(is_jump, jax.random.randint(jump_key, shape, 0, STATES), -1)

    def update(tables, samples):
        # Each table learns at a state of its own, so that the ensemble keeps its variance.
        states, jumps = samples
        if weighting is None:
            reward, next_state = step(states)
            new = reward + tables[next_state].mean(axis=1)
        else:
            new = jax.vmap(lambda *arguments: compute_target(tables, *arguments, weighting))(
                states, jumps
            )
        tables = tables.at[states, jnp.arange(TABLES)].set(new)
        return tables, ((tables[:STATES].mean(axis=1) - jnp.arange(STATES)) ** 2).mean()

    states = jax.random.randint(state_key, (UPDATES, TABLES), 0, STATES)
    return jax.lax.scan(update, tables.astype(float), (states, jumps))[1]


def compute_errors(weighting, noise, trials=TRIALS):
    keys = jax.random.split(jax.random.key(0, impl="philox4x32"), trials)
    return np.asarray(jax.lax.map(lambda key: run_trial(key, weighting, noise), keys))


def count_updates_to_converge(curves):
    """The median number of updates to a squared error below 1; infinite if it never gets there."""
    return np.median(np.where((curves < 1).any(axis=1), (curves < 1).argmax(axis=1) + 1, np.inf))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="chain.png")
    out, figure = parser.parse_args().out, Figure(figsize=(8, 3), layout="constrained")
    td_errors = compute_errors(None, 0)
    for axes, (model, noise) in zip(
        figure.subplots(1, 2, sharey=True), [("oracle", 0), ("noisy", 0.1)], strict=True
    ):
        for name, curves in {
            "TD": td_errors,
            "MVE": compute_errors("mve", noise),
            "STEVE": compute_errors("steve", noise),
        }.items():
            print(f"{model} model, {name}: {count_updates_to_converge(curves):,.0f} updates")
            axes.plot(np.median(curves, axis=0), label=name)
        axes.set(title=f"{model} model", xlabel="updates", yscale="log", ylim=(1e-2, 1e4))
    figure.axes[0].set_ylabel("mean squared error")
    figure.axes[0].legend(frameon=False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main()
