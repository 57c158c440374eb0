"""The training loop: drivers, the learner, periodic evaluation and metrics."""
