# Builds the drop-in: make -C bindings/umf [OUT=folder] [PROFILE=dev]
#
# A Rust cdylib cannot version its symbols, so the C compiler links a static library.

CARGO ?= cargo
PROFILE ?= release
TARGET := $(or $(CARGO_TARGET_DIR),$(abspath ../../target))
BUILT := $(TARGET)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
OUT ?= $(BUILT)/umf

SYMBOLS := $(shell grep -o 'umf[A-Z][A-Za-z]*' libumf.map)

.PHONY: library
library:
	$(CARGO) rustc -p usmpool-umf --lib --crate-type staticlib --profile $(PROFILE)
	mkdir -p "$(OUT)"
	@echo "Linking $(OUT)/libumf.so.1"
	@$(CC) -shared $(LDFLAGS) -o "$(OUT)/libumf.so.1" \
	    -Wl,-soname,libumf.so.1,--version-script=libumf.map,-Bsymbolic,--gc-sections \
	    -Wl,-z,nodelete,-z,defs,-z,relro,-z,now $(if $(filter release,$(PROFILE)),-Xlinker -S) \
	    $(SYMBOLS:%=-Wl,--require-defined=%) "$(BUILT)/libusmpool_umf.a" -lpthread -ldl -lm
	ln -sf libumf.so.1 "$(OUT)/libumf.so"
