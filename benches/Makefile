CARGO ?= cargo
PYTHON ?= python3
ROOT := $(abspath $(CURDIR)/..)
UMF := $(ROOT)/.clients/umf-1.2.0
export UMF_LIBRARY ?= $(UMF)/lib/libumf.so.1

.PHONY: bench speed scale footprint

bench: footprint speed scale

# ARGS goes to criterion: ARGS=mixed_4k is a filter, and ARGS=--test runs each benchmark once.
speed: $(filter $(UMF)/%,$(UMF_LIBRARY))
	$(CARGO) bench -p usmpool-benches --bench speed -- $(ARGS)

scale:
	$(MAKE) speed ARGS=--scale

# TRACES replaces those in traces/.
PLOT ?= $(ROOT)/target/footprint.svg
footprint:
	mkdir -p "$(dir $(PLOT))"
	$(CARGO) run --release -p usmpool-benches --example footprint -- --plot "$(PLOT)" $(TRACES)

$(UMF)/lib/libumf.so.1:
	$(PYTHON) -m venv "$(UMF)"
	"$(UMF)/bin/pip" install --quiet umf==1.2.0
