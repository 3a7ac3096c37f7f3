# Builds today's code and a release, for scripts/test-released.
# shellcheck shell=bash disable=SC2154 # That script sets the variables.

# Naming a test turns on the features that the dependencies have in scripts/test, whose build they
# then share.
targets=(--lib --bin heirlock --test header)

# Leaves the C library in $work/prefix, and cargo's list of what it built in $work/artifacts.
build_today() {
    echo "==> building today's code"
    cargo build "${everything[@]}" "${targets[@]}" --test gate \
        --message-format json-render-diagnostics >"$work/artifacts"
    ffi/install --from "$built" --prefix "$work/prefix"
}

# Leaves in a directory the commit's source, its command, its C library and its C program.
build_release() {
    local commit=$1 release=$2
    local scratch=$release/target/checked
    echo "==> building $commit"
    rm -rf "$release"
    mkdir -p "$release/source" "$scratch"
    git archive "$commit" | tar --extract --directory "$release/source"

    # Cargo gives both trees' crates the same file names, so they cannot share a target directory.
    # The release starts from a copy of today's dependencies instead.
    tar --create --format posix --directory "$built" --exclude '*heirlock*' .fingerprint build deps |
        tar --extract --directory "$scratch"
    CARGO_INCREMENTAL=0 CARGO_PROFILE_CHECKED_OPT_LEVEL=0 cargo build "${everything[@]}" "${targets[@]}" \
        --manifest-path "$release/source/Cargo.toml" --target-dir "$release/target"

    mv "$scratch/heirlock" "$release/"
    "$release/source/ffi/install" --from "$scratch" --prefix "$release/prefix"
    compile_c_program "$release"
    rm -rf "$release/target"
    touch "$release/complete"
}
