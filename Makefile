PYTHON_VERSION := $(shell cat .python-version)
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin

.PHONY: demo test quick soak gpu lint format manifest schema

demo: .venv/installed-all
	$(BIN)/cil demo

# Tests often wait for a server, so a third process keeps two cores busy.
test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

quick: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow' $(ARGS)

soak: .venv/installed-dev
	$(BIN)/pytest --capture=no --timeout=3600 tests/integration/soak.py

# Every check and measurement that needs a GPU. It takes hours, and the studies continue after an interruption.
gpu: .venv/installed-dev
	$(BIN)/pytest tests/learn/test_cuda.py
	$(BIN)/cil bench methods networks study generators --device cuda
	for study in beyond-report standard-large esgr-table esgr-rivals; do \
	  $(BIN)/cil run examples/$$study.yaml --device cuda --out .gpu-results/$$study || exit; \
	done

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Run this after adding or changing a built-in component.
manifest: .venv/installed-all
	$(BIN)/python -m cilcore.learn.plugins.manifest > .venv/manifest.json
	mv .venv/manifest.json cilcore/spec/manifest.json

# Run this after changing the spec's models.
schema: .venv/installed-all
	$(BIN)/python -m cilcore.spec.schema > docs/spec.schema.json

# pip runs outside the checkout, where pyenv does not insist on the version in .python-version.
.uv/bin/uv:
	@cd / && python3 -m pip install --quiet --upgrade --target '$(CURDIR)/.uv' uv \
	  || { echo 'Install uv, or pip for python3, and run make again.' >&2; exit 1; }

# uv finds or downloads the interpreter. An environment of another Python version is replaced.
$(BIN)/python$(PYTHON_VERSION): | $(filter .uv/%,$(UV))
	@$(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv \
	  || { echo 'Install Python $(PYTHON_VERSION) as python$(PYTHON_VERSION) on PATH, and run make again.' >&2; exit 1; }

.venv/installed-%: pyproject.toml | $(filter .uv/%,$(UV)) $(BIN)/python$(PYTHON_VERSION)
	@echo 'Installing into .venv. The first time, PyTorch takes a few minutes.'
	$(UV) pip install --quiet --python .venv --editable '.[$*]'
	@touch $@
