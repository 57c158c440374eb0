"""Compilation, devices, random keys and subprocesses."""
