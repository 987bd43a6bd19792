# The first of these that is Python 3.11 or newer makes the environment. `make PYTHON=...` names another.
PYTHON ?= python3 python3.14 python3.13 python3.12 python3.11 python
BIN := .venv/bin
INSTALLED := .venv/.installed
# transformers holds tokenizers below 1.0, so the tests that need torch get an environment on top of the first.
TORCH_BIN := .venv-torch/bin
TORCH_INSTALLED := .venv-torch/.installed
TORCH_PINS := torch==2.13.0 transformers==5.27.1 tokenizers==0.23.3 onnxscript==0.7.2
TORCH_TESTS ?= torch
PACKAGES_OF := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# Tests run side by side, where numpy's and torch's own threads would only spin.
test test-torch: export OMP_NUM_THREADS = 1

.PHONY: setup run test test-torch lint

setup: $(INSTALLED)

run: $(INSTALLED)
	$(BIN)/python examples/shop/demo.py

test: $(INSTALLED)
	$(BIN)/python -m compileall -q twogear tests benchmarks
	$(BIN)/python -m pytest -n 4 --dist worksteal

# The import comes first, as these tests would skip themselves without torch.
test-torch: $(TORCH_INSTALLED)
	$(TORCH_BIN)/python -c 'import torch'
	$(TORCH_BIN)/python -m pytest $$(grep -rl --include='test_*.py' torch tests) -k '$(TORCH_TESTS)'

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install $(PIP_FLAGS) -c constraints.txt -e ".[dev]"
	@touch $@

$(TORCH_INSTALLED): $(INSTALLED) Makefile
	$(BIN)/python -m venv --clear --without-pip .venv-torch
	echo "import site; site.addsitedir('$$($(BIN)/python $(PACKAGES_OF))')" \
		> "$$($(TORCH_BIN)/python $(PACKAGES_OF))/base.pth"
	$(TORCH_BIN)/python -m pip install --quiet --no-compile $(TORCH_PINS)
	@touch $@

$(BIN)/pip:
	@for python in $(PYTHON); do \
		if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
			echo "$$python -m venv .venv"; \
			exec "$$python" -m venv .venv; \
		fi; \
	done; \
	echo "Twogear needs Python 3.11 or newer, and none of these is: $(PYTHON)." >&2; \
	echo "Install one, or name it: make PYTHON=/path/to/python3" >&2; \
	exit 1
