PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL := $(PIP) install --progress-bar off
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
QUICK := not slow and not full

# The newest torch that ColossalAI accepts, and that of today's GPU images, whose CUDA build CI also tests.
CAPPED_TORCH := 2.5.1
CURRENT_TORCH := 2.11.0
# The transformers that goes with each, and the packages that must match it.
CAPPED_TRANSFORMERS := transformers==4.51.3 huggingface_hub==0.36.2 tokenizers==0.21.4 peft==0.13.2
CURRENT_TRANSFORMERS := transformers==5.17.0 huggingface_hub==1.33.0 tokenizers==0.23.3 peft==0.22.0
# An environment keeps the torch that it has, until `make install TORCH=VERSION` changes it.
READ_TORCH := from importlib.metadata import version; print(version("torch").partition("+")[0])
TORCH := $(or $(shell $(BIN)/python -c '$(READ_TORCH)' 2> /dev/null),$(CAPPED_TORCH))

# The machine that `make bundle` is for.
PYTHON_VERSION := 3.12
ARCH := $(shell uname -m)
# With a bundle and no .venv, `make gpu-report` needs no network.
FROM_BUNDLE := $(if $(wildcard $(VENV)),,$(wildcard bundle/*.whl))

# Tests read these packages' reference code. They are kept apart, or transformers would try to import them.
ORACLES := transformer-engine==2.20.2 torchao==0.18.0
# Tests have transformers load our exports with it. A later one does not import beside transformers 4.51.
COMPRESSED_TENSORS := compressed-tensors==$(if $(filter $(CAPPED_TORCH),$(TORCH)),0.12.2,0.21.0) loguru==0.8.0

.PHONY: demo test test-slow test-full test-gpu test-current-torch test-newest-torch lint install bundle install-bundle gpu-report

demo: install
	$(BIN)/llm-quant train

test: install $(VENV)/oracles
	$(PYTEST) -m "$(QUICK)"

test-slow: install $(VENV)/oracles
	$(PYTEST) -m "slow and not full"

test-full: install $(VENV)/oracles
	$(PYTEST)
	$(MAKE) test-newest-torch

test-gpu: install
	$(BIN)/pytest -m gpu

test-current-torch:
	$(MAKE) test VENV=.venv-current TORCH=$(CURRENT_TORCH) QUICK="$(QUICK) or each_torch"

test-newest-torch:
	rm -f .venv-newest/installed*
	$(MAKE) test VENV=.venv-newest TORCH=newest QUICK="$(QUICK) or each_torch"

gpu-report: $(if $(FROM_BUNDLE),install-bundle,install)
	$(if $(FROM_BUNDLE),.venv-bundle,$(VENV))/bin/python -m benchmarks.gpu_report

bundle:
	$(PYTHON) offline/bundle.py --python-version $(PYTHON_VERSION) --arch $(ARCH)

install-bundle:
	$(PYTHON) offline/install.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed-with-torch-$(TORCH)

$(VENV)/oracles: $(VENV)/installed-with-torch-$(TORCH)
	rm -rf $@
	$(INSTALL) --no-deps $(COMPRESSED_TENSORS)
	$(INSTALL) --no-deps --target $@ $(ORACLES)

$(VENV)/installed-with-torch-$(TORCH): pyproject.toml constraints.txt Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/installed*
ifeq ($(TORCH),$(CAPPED_TORCH))
	$(INSTALL) -c constraints.txt torch==$(TORCH) torchvision==0.20.1 $(CAPPED_TRANSFORMERS) -e ".[dev]"
else
	$(INSTALL) $(if $(filter newest,$(TORCH)),--upgrade torch,torch==$(TORCH))
	$(INSTALL) -r constraints.txt $(CURRENT_TRANSFORMERS)
	$(INSTALL) --no-deps colossalai==0.5.0 titans==0.0.7 -e .
endif
	@# Built for another torch, either would break the import of transformers.
	for name in torchao torchvision; do \
	    $(BIN)/python -c "import $$name" 2> /dev/null || $(PIP) uninstall -qqy $$name; \
	done
	touch $@
