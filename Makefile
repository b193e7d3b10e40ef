PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BENCHMARKS := commands learning pid_speed pid_quality fitting identification_trust \
	inventory_optimum inventory_histories inventory_speed studies

.PHONY: demo test test-deep test-install lint bench

demo: $(READY)
	$(BIN)/qcontrol tune examples/data/simulated_heater.csv --out out/demo

test: $(READY)
	$(BIN)/pytest -q -n auto

test-deep: $(READY)
	$(BIN)/python -m pip install --quiet --editable ".[deep]"
	$(BIN)/pytest -q -m deep tests/studies

test-install: $(READY)
	$(BIN)/python tests/check_install.py

bench: $(READY)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit 1; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
