PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test paper bench

demo: .venv/ready
	$(BIN)/neuralq train configs/pendulum.toml

test: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

paper: .venv/ready
	$(BIN)/python benchmarks/paper.py

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(PARTS)

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/ready-dev: .venv/ready
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

# The peers pin other versions of shared libraries, so they get an environment of their own.
.venv-bench/ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -c constraints.txt -e ".[gym,tables]" -r benchmarks/requirements.txt
	.venv-bench/bin/pip install -q --no-deps dm-control  # its labmaze has no wheel, and only mazes use that
	touch $@
