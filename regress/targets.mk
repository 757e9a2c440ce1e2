# Tests, lint, demo and benchmark. Each target first installs what it lacks; see harness/install.sh.
TOOLS_DIR ?= /var/tmp/outbox-tools-$(shell id -u)
export TOOLS_DIR

NEEDS := regress/harness/install.sh
VENV := $(TOOLS_DIR)/venv/bin
PYTHON := PYTHONPATH=$(CURDIR)/regress $(VENV)/python
# Most end-to-end tests wait rather than compute. Each worker has servers of its own.
WORKERS ?= 3
PYTEST := $(PYTHON) -m pytest regress

.PHONY: test test-decoder test-unit test-e2e installcheck lint demo bench figures fuzz soak

test:
	$(NEEDS) build postgresql python kafka debezium test-tools
	$(MAKE) test-decoder
	$(MAKE) test-unit
	$(MAKE) test-e2e

test-decoder:
	$(MAKE) -C outbox_decoder regress

test-unit:
	$(MAKE) -C shipper unit

# For a part of them: make test-e2e TESTS='-k poison'
test-e2e: all
	$(PYTEST) --numprocesses $(WORKERS) --dist worksteal $(TESTS)

# Tests what `make install` put in place. An empty build directory leaves the server to find the installed plugin.
installcheck:
	$(NEEDS) postgresql python kafka test-tools
	BUILD=/nonexistent SHIPPER=$(PREFIX)/bin/outbox-shipper $(PYTEST) -m core

demo:
	@$(NEEDS) build postgresql python
	@$(MAKE) --silent all
	@$(PYTHON) -u regress/demo.py

lint:
	$(NEEDS) build python lint
	git ls-files -z '*.c' '*.h' | xargs -0 -r clang-format --dry-run --Werror
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	git ls-files -z '*.py' ':!:*/test_*.py' | xargs -0 $(VENV)/mypy
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck
	$(MAKE) -C outbox_decoder tidy
	$(MAKE) -C shipper tidy

# Some sections: ONLY=backlog,steady. Without touching docs/: DRAFT=1, or QUICK=1 for a small trial.
bench:
	$(NEEDS) build postgresql python kafka debezium
	$(MAKE) all
	$(MAKE) -C regress/bench
	$(PYTHON) -m bench $(if $(ONLY),--only $(ONLY)) $(if $(DRAFT),--draft) $(if $(QUICK),--quick)

figures:
	$(NEEDS) build postgresql python kafka
	$(MAKE) all
	$(PYTHON) regress/e2e/figures.py

# Some of them, for longer: FUZZERS='frames pgoutput' FUZZ_SECONDS=600
fuzz:
	$(NEEDS) build fuzz
	$(MAKE) -C shipper fuzz

soak:
	$(MAKE) fuzz FUZZ_SECONDS=20
	$(NEEDS) build postgresql python kafka test-tools
	$(MAKE) all
	$(PYTEST) -m soak $(TESTS)
