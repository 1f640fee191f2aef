# Each target first installs what it needs and is missing, and says so: see scripts/setup.

PREFIX ?= /usr/local
PROFILE = release
CARGO_FLAGS =
# The processor that the wheel is for: x86_64 or aarch64.
ARCH = $(HOST)
SOAK_SECONDS ?= 600
SETUP = scripts/setup

LIBRARY := libnccl-net-fabtrace.so
BUILT := $(or $(CARGO_TARGET_DIR),target)/$(PROFILE:dev=debug)
DIST := target/dist
HOST := $(shell uname -m)
# Another processor's wheel is kept apart, so that `pip install dist/*.whl` finds one.
WHEELS := dist$(if $(filter-out $(HOST),$(ARCH)),/$(ARCH))
VENV := target/tools/venv/bin
# Where scripts/setup puts Rust, if this machine's own is missing or too old. `env` looks it up
# when the recipe runs, which make itself does not always do.
export PATH := $(CURDIR)/target/tools/rust/bin:$(PATH):$(HOME)/.cargo/bin
CARGO := env cargo

.NOTPARALLEL:
.PHONY: build demo test lint install wheel test-wheel test-verbs test-valgrind soak help
.PHONY: test-nccl test-slurm test-kubernetes

build: ## Build the library and the command into target/dist
	@$(SETUP) build
	$(CARGO) build --locked --profile $(PROFILE) $(CARGO_FLAGS)
	install -D $(BUILT)/libnccl_net_fabtrace.so $(DIST)/lib/$(LIBRARY)
	install -D $(BUILT)/fabtrace $(DIST)/bin/fabtrace

demo: build ## Run a checked all-reduce on loopback, with no GPU
	@$(DIST)/bin/fabtrace demo

test: ## Run the tests
	@$(SETUP) test
	$(CARGO) test --locked --workspace --no-fail-fast

lint: ## Check formatting, lints and types
	@$(SETUP) lint
	$(CARGO) fmt --all --check
	$(CARGO) fmt --manifest-path examples/rust-sink/Cargo.toml --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	git grep -lE '^#!.*\b(ba)?sh\b' -- ':!*.md' | xargs shellcheck

# Under sudo, install what the user has built, so that root owns nothing in target/.
install: $(if $(and $(SUDO_USER),$(wildcard $(DIST)/bin/fabtrace)),,build)
install: ## Install into PREFIX (default /usr/local), under DESTDIR if set
	install -D $(DIST)/lib/$(LIBRARY) "$(DESTDIR)$(PREFIX)/lib/$(LIBRARY)"
	install -D $(DIST)/bin/fabtrace "$(DESTDIR)$(PREFIX)/bin/fabtrace"
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" sinks/core/include/fabtrace_sink.h
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/fabtrace" LICENSE
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/fabtrace/dashboards" dashboards/*

wheel: ## Build a wheel for glibc 2.28 into dist/, for Arm with ARCH=aarch64
	@WHEEL_ARCH=$(ARCH) $(SETUP) wheel
	scripts/build-portable $(ARCH) $(PROFILE) $(CARGO_FLAGS)
	WHEEL_BINARIES=target/portable/$(ARCH)/dist \
		$(VENV)/hatchling build --clean --target wheel --directory $(WHEELS)

test-wheel: wheel ## Build the wheel and run it on glibc 2.28, under qemu with ARCH=aarch64
	@WHEEL_ARCH=$(ARCH) $(SETUP) test-wheel
	scripts/test-portable $(WHEELS)/*.whl

test-verbs: ## Run the conformance tests on emulated verbs
	@$(SETUP) build
	scripts/test-verbs

test-nccl: build ## With a GPU and PyTorch, run the real-NCCL tests under release NCCL=X.Y.Z
	scripts/test-nccl "$(NCCL)"

test-valgrind: ## Run the conformance tests under valgrind
	@$(SETUP) test
	scripts/test-valgrind

test-slurm: build ## As root, run a job, agents and a watch under a real Slurm
	@$(SETUP) test-slurm
	python3 tests/clusters/slurm.py $(DIST)

test-kubernetes: build ## As root, check the manifests against a real API server
	@$(SETUP) test-kubernetes
	python3 tests/clusters/kubernetes.py $(DIST) target/tools/kubernetes/bin

soak: ## Run the soak test for SOAK_SECONDS (default 600)
	@$(SETUP) test
	SOAK_SECONDS=$(SOAK_SECONDS) $(CARGO) test --locked --test soak -- --nocapture

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile
