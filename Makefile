PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP ?= $(BIN)/python -m pip

# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-frontends test-triton lint servers clean

demo: $(VENV)/.installed
	@$(BIN)/python examples/make_classifier.py build/demo
	$(BIN)/farm submit build/demo/classifier.onnx --samples build/demo/samples -o out
	@echo
	@echo "Next:"
	@echo "  . $(BIN)/activate"
	@echo "  farm status classifier"
	@echo "  farm submit hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=1:4:16 --dim sequence_length=1:128:256 -o out"

test: $(VENV)/.tested servers
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# The client's tests again, through `farm serve`, and the slow tests of a farm that many people share.
.PHONY: test-team
test-team: $(VENV)/.tested servers
	$(BIN)/pytest --remote tests/client tests/cli tests/export tests/remote tests/web tests/test_readme.py

# Apart from `make test`, because it downloads PyTorch, TensorFlow and Paddle (7.2 GB on disk).
test-frontends: export FARM_FRONTENDS_DIR ?= $(CURDIR)/.tools/frontends
test-frontends: $(VENV)/.tested
	$(BIN)/farm frontend install torch tensorflow paddle
	$(BIN)/pytest tests/frontends

# Apart from `make test`, because it downloads a Triton server. Only that server is taken from nvidia-pytriton,
# whose Python wants NumPy 1. Its strings need NumPy 1 too, and their test is skipped where that has no wheel.
test-triton: $(VENV)/.tested
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .tools/triton nvidia-pytriton==0.7.0 grpcio
	-$(BIN)/python -m pip install --quiet --only-binary :all: --upgrade --no-deps --target .tools/triton/numpy1 'numpy<2' 'ml-dtypes<0.6'
	PYTHONPATH=$(CURDIR)/.tools/triton $(BIN)/pytest tests/triton

lint: $(VENV)/.tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p farm
	$(BIN)/lint-imports

# Installs what the tests need beyond Python, where it can. Tests that still lack something say so, and skip.
servers: | $(BIN)/python
	-@$(BIN)/python -m tests.support.install

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.tested: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install --quiet -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.installed

clean:
	rm -rf $(VENV) .tools build dist out
