#!/usr/bin/env bash
# Installs the working tree in each way that docs/install.md gives for Rust and pip, and runs the
# result outside the checkout. `make test-install` runs this.
set -Eeuo pipefail
trap 'echo "$0:$LINENO: failed: $BASH_COMMAND" >&2' ERR
python=$(realpath "${1:?usage: install.sh CLIENTS}")/python-tools/bin/python
checkout=$(realpath "$(dirname "$0")/..")
unset USMPOOL_CONFIG

target=$(realpath -m "${CARGO_TARGET_DIR:-$checkout/target}")
export CARGO_TARGET_DIR=$target/install/build CARGO_INCREMENTAL=0
export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0
libraries=(usmpool-providers usmpool-pools usmpool)
crates=("${libraries[@]}" usmpool-cli)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Cargo keeps a clone and a build for each URL, so this one stays the same.
repository=$target/install/usmpool.git
url=file://$repository

commit_working_tree() (
    rm -rf "$repository"
    git init --quiet --bare --initial-branch=main "$repository"
    cd "$checkout"
    export GIT_DIR=$repository GIT_WORK_TREE=$checkout
    git add --all
    git -c user.name=usmpool -c user.email=usmpool@localhost -c commit.gpgsign=false \
        commit --quiet --message "The working tree"
)

# replay ROOT
replay() {
    printf 'op,id,size\na,0,1000\na,1,3000000\nf,0,\na,2,1000\nf,1,\nf,2,\n' >trace.csv
    "$1/bin/usmpool" replay --verify --json trace.csv |
        "$python" -c 'import json, sys; assert json.load(sys.stdin)["peak_live_bytes"] == 3001000'
}

command_from_git() {
    cargo install --quiet --locked --debug --root from-git --git "$url"
    replay from-git
}

library_from_git() (
    cargo new --quiet --vcs none dependant && cd dependant
    cp "$checkout/usm/examples/quickstart.rs" src/main.rs
    cp "$checkout/Cargo.lock" .
    cargo add --quiet usmpool --git "$url"
    [[ $(cargo run --quiet) == "device buffers: 100, driver allocations: 1,"* ]]
)

# The command uses all three libraries, so building it from the archives covers them too.
packaged_crates() {
    local name patches=()
    git clone --quiet "$url" clone
    (cd clone && cargo package --quiet --locked --no-verify --target-dir "$work" "${crates[@]/#/--package=}")
    rm -rf clone
    for name in "${crates[@]}"; do
        mkdir -p "crates/$name"
        tar --extract --strip-components=1 -C "crates/$name" -f package/"$name"-[0-9]*.crate
        ls "crates/$name"/{LICENSE-APACHE,LICENSE-MIT,README.md} >/dev/null
    done
    for name in "${libraries[@]}"; do
        patches+=(--config "patch.crates-io.$name.path='$work/crates/$name'")
    done
    (cd crates/usmpool-cli && cargo build --quiet "${patches[@]}")
    install -D "$CARGO_TARGET_DIR/debug/usmpool" from-crates/bin/usmpool
    replay from-crates
}

# `make test-python` has compiled the dependencies into $target with the same settings.
python_from_git() {
    env -u CARGO_INCREMENTAL CARGO_TARGET_DIR="$target" PYO3_PYTHON="$python" \
        MATURIN_PEP517_ARGS="--locked --profile dev" \
        "$python" -m pip install --quiet --no-cache-dir --disable-pip-version-check \
        --target site "git+$url#subdirectory=bindings/python"
    ls site/usmpool-*.dist-info/licenses/{LICENSE-APACHE,LICENSE-MIT} >/dev/null
    PYTHONPATH=site "$python" - <<END
import usmpool

pool = usmpool.Pool(backend="system")
buffer = pool.alloc((1000,), "uint8", kind="host", zero=True)
assert (bytes(buffer), pool.stats().live_blocks) == (bytes(1000), 1)
END
}

commit_working_tree
for way in python_from_git command_from_git library_from_git packaged_crates; do
    # Cargo would take an earlier build of these for current: clones and archives have no dates to go by.
    (cd "$checkout" && cargo clean --quiet "${crates[@]/#/--package=}")
    SECONDS=0
    "$way"
    echo "$way works ($SECONDS s)"
done
