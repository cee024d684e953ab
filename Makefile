PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
LEROBOT_VENV ?= .venv-lerobot
# These train networks, compile the large kernels, or start browsers and other processes.
SLOW_TESTS := act cli runtime follow/neural segment/policy synthesize/learning synthesize/domains/test_kernels.py \
	data/episodes/test_demonstrations.py describe/test_captioner.py rescore/test_language_models.py \
	translate/test_benchmarks.py units/test_activation_cache.py units/test_contract.py \
	test_bench.py test_contract.py test_damage.py test_docs.py

.PHONY: demo test test-quick test-cuda test-lerobot lint docs

demo: .venv/installed
	$(BIN)/groundling demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal $(addprefix --ignore=tests/,$(SLOW_TESTS))

test-cuda: .venv/installed-dev
	$(BIN)/pytest -q tests/cuda

test-lerobot: $(LEROBOT_VENV)/installed
	$(LEROBOT_VENV)/bin/pytest -q tests/lerobot_integration

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict --quiet

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@

# LeRobot caps the versions of NumPy, PyTorch and PyAV, so it has its own environment, without constraints.txt.
$(LEROBOT_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(LEROBOT_VENV)
	$(LEROBOT_VENV)/bin/pip install -q --no-compile -e . 'lerobot[dataset,sarm]>=0.7.1' hypothesis pytest
	touch $@
