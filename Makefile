PYTHON_VERSION := $(shell cat .python-version)
NEWEST_PYTHON_VERSION := 3.15
IS_SUPPORTED := import sys; sys.version_info >= (3, 14) or sys.exit(1); print(sys.executable)
# Interpreters are also probed from /, where .python-version does not restrict pyenv's shims.
PYTHON ?= $(shell for directory in . /; do \
	for name in python$(PYTHON_VERSION) python$(NEWEST_PYTHON_VERSION) python3; do \
	(cd $$directory && $$name -c '$(IS_SUPPORTED)') 2>/dev/null && exit; done; done)
MISSING_PYTHON := { echo "Python $(PYTHON_VERSION) was not found. Install it, for example with \
	'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)'." >&2; exit 1; }

UV := .venvs/uv/bin/uv
INSTALL := $(UV) pip install --quiet
DEV := .venvs/dev/bin
TEST_ENVIRONMENTS := .venvs/dev/installed .venvs/gymnax/installed .venvs/robotics/installed \
	.venvs/playground/installed

# The packages that an extra caps below their versions in constraints.txt.
CAPPED_BY_gymnax := gymnasium|jax|jaxlib
CAPPED_BY_robotics := mujoco

# Without cached bytecode, every start of JAX takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-dev test-extended test-extras test-newest-python benchmark

demo: .venv/base.installed
	rm -rf runs/demo
	.venv/bin/foresail train sac Pendulum-v1 --steps 8k --out runs/demo
	.venv/bin/foresail eval runs/demo
	.venv/bin/foresail video runs/demo
	.venv/bin/foresail report runs/demo --out runs/demo/report.html
	@echo "Open runs/demo/report.html in a browser."

test: $(TEST_ENVIRONMENTS)
	$(MAKE) --no-print-directory --jobs=2 lint test-newest-python test-extras
	$(MAKE) --no-print-directory test-dev

lint: .venvs/dev/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/lint-imports --no-cache
	$(DEV)/mypy

test-dev: .venvs/dev/installed
	$(DEV)/pytest --quiet --numprocesses auto --dist worksteal

test-extended: .venvs/dev/installed .venvs/gymnax/installed
	$(DEV)/pytest --quiet --numprocesses auto --dist worksteal --extended -m extended
	.venvs/gymnax/bin/pytest --quiet --extended tests/test_devices.py

test-extras: .venvs/gymnax/installed .venvs/robotics/installed .venvs/playground/installed
	.venvs/gymnax/bin/pytest --quiet --extended tests/extras/test_gymnax.py
	.venvs/robotics/bin/pytest --quiet tests/extras/test_robotics.py
	.venvs/playground/bin/pytest --quiet tests/extras/test_playground.py

test-newest-python: $(UV)
	@set -e; \
	python=$$($(UV) --directory / python find --system $(NEWEST_PYTHON_VERSION) 2>/dev/null) || \
		{ echo "Python $(NEWEST_PYTHON_VERSION) was not found, so it is not tested."; exit 0; }; \
	set -x; \
	$(UV) venv --quiet --clear --python "$$python" .venvs/newest; \
	$(INSTALL) --python .venvs/newest --constraint constraints.txt --editable .; \
	.venvs/newest/bin/foresail train ppo CartPole-v1 --steps 2k --out .venvs/newest/run; \
	.venvs/newest/bin/foresail eval .venvs/newest/run

benchmark: $(TEST_ENVIRONMENTS)
	$(DEV)/python benchmarks/speed.py

$(UV):
	@test -n "$(PYTHON)" || $(MISSING_PYTHON)
	"$(PYTHON)" -m venv --clear .venvs/uv
	.venvs/uv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

# An existing .venv is kept unless its Python is too old.
.venv/base.installed: pyproject.toml constraints.txt | $(UV)
	@.venv/bin/python -c '$(IS_SUPPORTED)' >/dev/null 2>&1 || "$(PYTHON)" -m venv --clear .venv
	$(INSTALL) --python .venv --constraint constraints.txt --editable .
	@touch $@

# One environment for each tested extra. uv downloads the interpreter if it finds none.
.venvs/%/installed: pyproject.toml constraints.txt .python-version | $(UV)
	@$(UV) python find --system $(PYTHON_VERSION) >/dev/null 2>&1 || \
		$(UV) python install --no-bin $(PYTHON_VERSION) 2>/dev/null || $(MISSING_PYTHON)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) $(@D)
	awk -F == '$$1 !~ /^($(CAPPED_BY_$*))$$/' constraints.txt >$(@D)/constraints.txt
	$(INSTALL) --python $(@D) --constraint $(@D)/constraints.txt --editable '.[$*]' hypothesis pytest
	@touch $@
