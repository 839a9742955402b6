# Each target sets up what it needs. The work is in scripts/, the variables in configure-options.md.

PREFIX ?= /usr/local
export PREFIX DESTDIR PEER PORTABLE OFI_LINKS

.PHONY: build demo test bench install dist lint regenerate clean help
.NOTPARALLEL:

build: ## Build the plugin and the weft command into target/dist
	@scripts/build

demo: ## Move checked data between two processes on loopback, and through NCCL if there is a GPU
	@scripts/demo

test: ## Run every test that needs no GPU, on the system's libfabric and on 2.x
	@scripts/test

bench: ## Measure the plugin, beside another if PEER is the path of its library
	@scripts/bench

install: ## Build, and install under PREFIX (/usr/local), staged in DESTDIR if that is set
	@scripts/install

dist: ## Build a tarball, a .deb and a wheel, for glibc 2.28 and later, into target/packages
	@scripts/dist

lint: ## Check formatting, lints, links, and that generated files are current
	@scripts/lint

regenerate: ## Rewrite the generated files: the bindings and configure-options.md
	@scripts/regenerate

clean: ## Remove the build, and the tools installed beside it
	cargo clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-11s %s\n", $$1, $$2 }' Makefile
