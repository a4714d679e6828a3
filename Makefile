PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL := $(PIP) install --progress-bar off
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
QUICK := not slow and not full

# The newest torch that ColossalAI accepts, and the newer one that CI also tests.
CAPPED_TORCH := 2.5.1
CURRENT_TORCH := 2.13.0
# An environment keeps the torch that it has, until `make install TORCH=VERSION` changes it.
READ_TORCH := from importlib.metadata import version; print(version("torch").partition("+")[0])
TORCH := $(or $(shell $(BIN)/python -c '$(READ_TORCH)' 2> /dev/null),$(CAPPED_TORCH))


# Tests read these packages' reference code. They are kept apart, or transformers would try to import them.
ORACLES := transformer-engine==2.20.2 torchao==0.18.0

.PHONY: demo test test-slow test-full test-gpu test-current-torch lint install

demo: install
	$(BIN)/llm-quant train

test: install $(VENV)/oracles
	$(PYTEST) -m "$(QUICK)"

test-slow: install
	$(PYTEST) -m "slow and not full"

test-full: install $(VENV)/oracles
	$(PYTEST)

test-gpu: install
	$(BIN)/pytest -m gpu

test-current-torch:
	$(MAKE) test VENV=.venv-current TORCH=$(CURRENT_TORCH) QUICK="$(QUICK) or each_torch"

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed-with-torch-$(TORCH)

$(VENV)/oracles: Makefile | install
	rm -rf $@
	$(INSTALL) --no-deps --target $@ $(ORACLES)

$(VENV)/installed-with-torch-$(TORCH): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/installed*
ifeq ($(TORCH),$(CAPPED_TORCH))
	$(INSTALL) -c constraints.txt torch==$(TORCH) torchvision==0.20.1 -e ".[dev]"
else
	$(INSTALL) torch==$(TORCH)
	$(INSTALL) -r constraints.txt
	$(INSTALL) --no-deps colossalai==0.5.0 titans==0.0.7 -e .
endif
	@# Built for another torch, either would break the import of transformers.
	for name in torchao torchvision; do \
	    $(BIN)/python -c "import $$name" 2> /dev/null || $(PIP) uninstall -qqy $$name; \
	done
	touch $@
