# The build that the tests share. Naming the same packages each time spares cargo from building twice.
# shellcheck shell=bash disable=SC2034
everything=(--locked --profile checked --workspace --exclude heirlock-compare --exclude heirlock-fuzz --exclude heirlock-python --all-features)
built=$(realpath -m "${CARGO_TARGET_DIR:-target}/checked")
RUSTC_WORKSPACE_WRAPPER=$(realpath scripts/rustc-for-tests)
export RUSTC_WORKSPACE_WRAPPER

build_everything() {
    cargo build "${everything[@]}" --lib --bins --tests
}

# Prints the path of a test's program, which it builds.
test_program() {
    cargo test "${everything[@]}" --no-run --test "$1" --message-format json-render-diagnostics |
        jq -r --arg name "$1" 'select(.target.name == $name) | .executable'
}

# Leaves out the end-to-end tests that have nothing to do with the transport, which run once, on TCP.
transport_only=()
for tests in demo:: manual:: names:: restore:: run::terminal:: run::lifetime:: run::several:: shell_text:: deadlocks:: marks:: \
    handover::a_table_ handover::another_clusters handover::only_its_owner spaces::orders:: spaces::restarts::; do
    transport_only+=(--skip "$tests")
done
