"""The parts that algorithms share, as pure functions of settings, states and batches."""
