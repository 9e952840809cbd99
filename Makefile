# ONNX Runtime and Ray, which the tests need, have no build for a Python later than that of .python-version.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
# Two processes, since tracing an export keeps only one core busy. Reordered, the slowest files would start last.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
QUICK_TESTS := anomaly_model adaptation server decisions search quality_checks roi tiling images masks completeness \
	layouts metrics heads

.PHONY: demo test test-quick lint test-lowest

demo: .venv/product
	$(BIN)/coevoad demo

test: .venv/tools
	$(PYTEST)

test-quick: .venv/tools
	HF_HUB_OFFLINE=1 $(PYTEST) $(QUICK_TESTS:%=tests/test_%.py)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests under the oldest version of each dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) .ci/lowest.py > .venv-lowest/requirements.txt
	.venv-lowest/bin/pip install --quiet --requirement .venv-lowest/requirements.txt --editable .
	.venv-lowest/bin/pytest $(TESTS)

# The torch and torchvision releases that the project is tested with; `pip install .` accepts later ones.
.venv/product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.16.0 torchvision==0.29.2 --editable .
	touch $@

.venv/tools: .venv/product
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
