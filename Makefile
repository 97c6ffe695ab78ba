PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
ACTIONLINT := $(or $(shell command -v actionlint),.venv/actionlint/bin/actionlint)
# The tests that compile little or nothing.
QUICK := $(addprefix tests/,cli diagnosis formats views test_layers.py released/test_interface.py \
	compiler/test_jax_internals.py fixes/test_axes.py fixes/test_proof.py)

.PHONY: lab test-quick test test-notebooks test-tpu test-gpu test-full lint lint-workflows build site wheel twin colab

lab: .venv/has-lab
	@$(MAKE) .venv/has-tpu >.venv/tpu.log 2>&1 || \
		echo "The TPU's compiler could not be installed (see .venv/tpu.log), so the lessons will use the CPU's."
	$(BIN)/jupyter lab $(LAB_FLAGS) lessons/01_first_spike.ipynb

test-quick: .venv/has-dev
	$(PYTEST) -m "not slow and not pinned" -p tests.install.no_browser $(QUICK)

test: .venv/has-dev
	$(PYTEST)

test-notebooks: .venv/has-dev
	$(PYTEST) -m "notebooks and not slow"

test-tpu: .venv/has-dev .venv/has-tpu
	$(PYTEST) --require-tpu -m "tpu and not slow"

test-gpu: .venv/has-dev .venv/has-gpu
	$(PYTEST) --require-gpu -m "gpu and not slow"

test-full: .venv/has-dev
	$(PYTEST) -m ""
	$(BIN)/python -m scripts.twin

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-workflows: $(ACTIONLINT)
	PATH="$(abspath $(dir $(ACTIONLINT))):$$PATH" actionlint

build: .venv/has-dev
	$(BIN)/tpumem build

site: .venv/has-site
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning -c docs/site -d build/doctrees . build/site
	@echo "To read it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site"

wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --no-deps --wheel-dir dist .

# Both take lesson numbers, as in: make twin LESSONS="1 5"
twin: .venv/has-dev
	$(BIN)/python -m scripts.twin $(LESSONS)

colab: .venv/has-dev
	$(BIN)/python -m scripts.colab_tpu $(LESSONS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] <= (3, 13) or sys.exit("This needs Python 3.11 to 3.13. Name one, as in: make lab PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

.venv/actionlint/bin/actionlint: | $(BIN)/python
	@command -v micromamba >/dev/null || { echo "This needs actionlint or micromamba on PATH."; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/actionlint" \
		--override-channels --channel conda-forge actionlint shellcheck
