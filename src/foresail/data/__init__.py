"""Replay: windows of time steps, priorities and hindsight."""
