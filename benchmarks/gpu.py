"""The table of speed.py on this machine's GPU, within ten minutes. It installs nothing.

    python benchmarks/gpu.py [CASE...]

Each case runs foresail on the GPU and on the CPU, and each of its peers that can be imported, on
the GPU. A case whose environment is not installed is left out. A figure is steps per second.
"""

import importlib.util
import os
import subprocess
import sys
import time

from speed import CASES, LARGE_BATCH, measure_step_rate

TIMEOUT, CASE_TIMEOUT, TIMED_SECONDS = 570, 60, 2
PEER_MODULES = {"sb3": "sb3_contrib", "sbx": "sbx", "rejax": "rejax"}
ENV_MODULES = {
    "Half": "mujoco",
    "ALE/": "ale_py",
    "Fetch": "gymnasium_robotics",
    "gymnax": "gymnax",
}


def is_installed(module):
    return module is not None and importlib.util.find_spec(module) is not None


def format_rate(library, case, deadline, **variables):
    timeout = min(deadline - time.monotonic(), CASE_TIMEOUT)
    options = {"timeout": timeout, "python": sys.executable, "variables": os.environ | variables}
    try:
        return f"{measure_step_rate(library, case, TIMED_SECONDS, **options):,.0f}"
    except subprocess.TimeoutExpired:
        return "timeout"


def main():
    deadline, cases = time.monotonic() + TIMEOUT, LARGE_BATCH | CASES
    query = "import jax; print(jax.devices('gpu')[0].device_kind, 'with JAX', jax.__version__)"
    if subprocess.run([sys.executable, "-c", query], stderr=subprocess.DEVNULL).returncode:
        raise SystemExit("JAX finds no GPU. Install the cuda extra.")
    for name in sys.argv[1:] or cases:
        case, peers = cases[name]
        if all(is_installed(x) for key, x in ENV_MODULES.items() if case["env"].startswith(key)):
            rates = {
                "GPU": format_rate("foresail", case, deadline),
                "CPU": format_rate("foresail", case, deadline, JAX_PLATFORMS="cpu"),
            } | {
                x: format_rate(x, case, deadline)
                for x in peers
                if is_installed(PEER_MODULES.get(x))
            }
            print(
                f"{name:<18}" + "".join(f"{k} {x}".ljust(18) for k, x in rates.items()), flush=True
            )


if __name__ == "__main__":
    main()
