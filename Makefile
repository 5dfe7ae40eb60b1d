CARGO ?= cargo
CLIENTS := $(CURDIR)/.clients

.PHONY: test clients test-clients

# Needs only Rust and a C compiler.
test:
	$(CARGO) test --workspace

# Installs other projects' drivers, libraries and headers into .clients/.
clients:
	tests/clients/install.sh "$(CLIENTS)"

# Runs the tests that need them. ARGS goes to `cargo test`, as in ARGS="--test opencl".
test-clients: clients
	. "$(CLIENTS)/env" && $(CARGO) test -p usmpool-clients --features installed $(ARGS)
