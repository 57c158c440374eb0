import os
import tempfile

import hypothesis
import jax
import pytest

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
CACHE = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = CACHE.name

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None)
hypothesis.settings.load_profile("quick")

LONG_RUNNING = {
    "test_learning",
    "test_hindsight",
    "test_expansion",
    "test_collect",
    "test_model_rollouts",
}
TESTS_OF_THE_CACHE = {"test_backend", "test_policy"}


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run the extended tests")


def pytest_collection_modifyitems(config, items):
    """`extended(always=[...])` runs by default only the cases whose ids start with one of those."""

    def is_selected(item):
        if config.getoption("--extended") or not (marker := item.get_closest_marker("extended")):
            return True
        return item.name.partition("[")[2].startswith(tuple(marker.kwargs.get("always", ())))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(autouse=True)
def disable_optimizations(request, monkeypatch):
    """Most tests run for so few steps that optimising their code costs more than it saves."""
    is_short = request.module.__name__ not in LONG_RUNNING
    jax.config.update("jax_disable_most_optimizations", is_short)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(is_short)))  # For subprocesses.


@pytest.fixture(autouse=True)
def share_compilations(request):
    """Many tests compile the same functions. foresail's own cache yields to one given to JAX."""
    is_shared = request.module.__name__ not in TESTS_OF_THE_CACHE
    jax.config.update("jax_compilation_cache_dir", f"{CACHE.name}/jax" if is_shared else None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
