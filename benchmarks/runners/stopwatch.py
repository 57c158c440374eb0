"""The timing that every runner shares. A runner gets its case as JSON and prints one rate."""

import json
import sys
import time

CASE = json.loads(sys.argv[1])


class Stopwatch:
    """Measures steps per second, starting after the case's `untimed_steps`."""

    def __init__(self):
        self.start = self.rate = None

    def record(self, step):
        """Update `rate`, and return whether the case's `seconds` have elapsed."""
        now = time.perf_counter()
        if self.start is None:
            self.start = (now, step) if step >= CASE["untimed_steps"] else None
            return False
        self.rate = (step - self.start[1]) / (now - self.start[0])
        return now - self.start[0] >= CASE["seconds"]


def measure_call_rate(function):
    stopwatch, calls = Stopwatch(), 0
    while not stopwatch.record(calls):
        for _ in range(100):
            function()
        calls += 100
    return stopwatch.rate
