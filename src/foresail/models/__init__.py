"""Networks with a role: actor, critic, world model and value prediction."""
