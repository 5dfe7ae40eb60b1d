CARGO ?= cargo
CLIENTS := $(CURDIR)/.clients

.PHONY: test clients test-clients ur-speed

# Needs only Rust and a C compiler.
test:
	$(CARGO) test --workspace

# Installs other projects' drivers, libraries and headers into .clients/.
clients:
	tests/clients/install.sh "$(CLIENTS)"

# Runs the tests that need them. ARGS goes to `cargo test`, as in ARGS="--test opencl".
test-clients: clients
	$(MAKE) -C bindings/umf PROFILE=dev OUT="$(CLIENTS)/drop-in"
	. "$(CLIENTS)/env" && $(CARGO) test -p usmpool-clients --features installed $(ARGS)

# Times urUSMDeviceAlloc plus urUSMFree on UMF and on the drop-in, over the simulated driver.
ur-speed: clients
	$(MAKE) -C bindings/umf
	$(CARGO) build -p simdrv-level-zero
	tests/clients/ur_speed.sh "$(CLIENTS)" "$(or $(CARGO_TARGET_DIR),$(CURDIR)/target)"
