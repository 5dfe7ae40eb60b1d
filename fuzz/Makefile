CARGO ?= cargo
TARGETS ?= $(basename $(notdir $(wildcard targets/*.rs)))
DURATION ?= 600
MEMORY_MB ?= 1024
INPUT_SECONDS ?= 20

# Naming the platform keeps the flags away from build scripts, which do not link libFuzzer.
PLATFORM := $(shell rustc --print host-tuple)
BUILT := target/$(PLATFORM)/release/examples
COVERAGE := level=4 inline-8bit-counters pc-table trace-compares
FLAGS := --cfg fuzzing -Cpasses=sancov-module $(COVERAGE:%=-Cllvm-args=-sanitizer-coverage-%)

seeds = $(if $(filter pickle,$1),../usm/tests/trace/pickles,seeds/$1)

.PHONY: run build lint $(TARGETS)
run: $(TARGETS)

build:
	RUSTFLAGS="$(FLAGS)" $(CARGO) build --release --examples --target $(PLATFORM) --target-dir target

# In the workspace's folder and from its lock file, so that the two share what they have checked.
lint:
	cp ../Cargo.lock .
	$(CARGO) fmt --check
	$(CARGO) clippy --all-targets --target-dir "$(or $(CARGO_TARGET_DIR),../target)" -- -D warnings

$(TARGETS): build
	mkdir -p corpus/$@ findings
	$(BUILT)/$@ corpus/$@ $(call seeds,$@) $(addprefix -dict=,$(wildcard words/$@.dict)) \
	    -max_total_time=$(DURATION) -rss_limit_mb=$(MEMORY_MB) -timeout=$(INPUT_SECONDS) \
	    -max_len=4096 -artifact_prefix=findings/$@- -print_final_stats=1
