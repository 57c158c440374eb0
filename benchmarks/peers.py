"""Running a script of runners/ with a library. Each peer gets an environment under .peers."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
# These suites are installed apart, and only their own cases use them.
SEPARATE_EXTRAS = {"Fetch": "robotics", "gymnax/": "gymnax", "playground/": "playground"}


def get_python(library, env_id):
    """Return the interpreter that runs `library` on `env_id`."""
    extra = next((name for key, name in SEPARATE_EXTRAS.items() if env_id.startswith(key)), None)
    if library != "foresail":
        return install_peer([library, extra] if extra == "robotics" else [library])
    python = (
        BENCHMARK_DIRECTORY.parent / f".venvs/{extra}/bin/python"
    )  # make test and make benchmark create it.
    return python if extra and python.exists() else sys.executable


def install_peer(requirement_names):
    """Install the named files of requirements/ unless they are unchanged; return the Python."""
    directory = BENCHMARK_DIRECTORY / ".peers" / "-".join(requirement_names)
    files = [BENCHMARK_DIRECTORY / "requirements" / f"{name}.txt" for name in requirement_names]
    python, installed = directory / "bin" / "python", directory / "installed.txt"
    expected = "".join(file.read_text() for file in files)
    if not installed.exists() or installed.read_text() != expected:
        print(f"Installing {directory.name}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, directory], check=True)
        options = ["--compile-bytecode", *(f"--requirements={file}" for file in files)]
        subprocess.run([*uv, "pip", "install", "--python", python, *options], check=True)
        installed.write_text(expected)
    return python


def run_script(library, runner, case, timeout=None, variables=None, python=None):
    """Return the runner's output, split at whitespace, and its process's duration in seconds."""
    case_json = json.dumps(case | {"library": library})
    command = [
        python or get_python(library, case["env"]),
        BENCHMARK_DIRECTORY / "runners" / f"{runner}.py",
        case_json,
    ]
    start = time.perf_counter()
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=variables or os.environ
    )
    if result.returncode:
        raise SystemExit(f"{library} failed:\n{result.stderr}")
    return result.stdout.split(), time.perf_counter() - start
