# The Rust library's promises, for scripts/test-released.
# shellcheck shell=bash disable=SC2154 # That script sets the variables.

# It must read the toolchain's rustdoc JSON. This one reads that of Rust 1.95.
semver_checks_version=0.51.0
semver_checks=$cache/semver-checks-$semver_checks_version

# Unoptimised, it builds in a fraction of the time, and this API is small.
install_semver_checks() {
    [[ -x $semver_checks/bin/cargo-semver-checks ]] ||
        run cargo install --locked --debug "cargo-semver-checks@$semver_checks_version" --root "$semver_checks" \
            --config 'profile.dev.package."*".opt-level=0' --config profile.dev.debug=false
}

# For the client alone, and with every feature that the release had.
check_rust_api() {
    local release=$1 all features
    all=$(cargo metadata --no-deps --format-version 1 --manifest-path "$release/source/Cargo.toml" |
        jq --raw-output '.packages[] | select(.name == "heirlock") | .features | keys | join(",")')
    for features in '' "$all"; do
        echo "==> cargo-semver-checks, with the features [$features]"
        describe_api "$release/source" "$features" "$work/old.json"
        describe_api . "$features" "$work/new.json"
        # Whatever the version numbers say, nothing may break.
        "$semver_checks/bin/cargo-semver-checks" semver-checks --release-type minor \
            --baseline-rustdoc "$work/old.json" --current-rustdoc "$work/new.json"
    done
}

# Left to itself, cargo-semver-checks would ignore Cargo.lock and build the dependencies for each
# side. RUSTC_BOOTSTRAP makes some of them build again, so it stays out of the usual directory.
describe_api() {
    local source=$1 features=$2 output=$3
    RUSTC_BOOTSTRAP=heirlock cargo rustdoc --locked --quiet --lib --no-default-features --features "$features" \
        --manifest-path "$source/Cargo.toml" --target-dir "$cache/rustdoc" -- \
        -Z unstable-options --output-format json --document-private-items --document-hidden-items --cap-lints allow
    mv "$cache/rustdoc/doc/heirlock.json" "$output"
}

# The release's example and its tests of the client, which use only the documented API. They see
# what cargo-semver-checks does not: a changed type, and changed behaviour. The example needs a
# server, so it is left in $work for commands.rs to run.
check_rust_programs() {
    local release=$1 example rustc
    # Every library in today's build. Of two with one name, the other is for build scripts.
    jq --raw-output --slurp '
        map({name: .target.name, features, file: .filenames[]? | select(endswith(".rlib"))})
        | group_by(.name)[] | max_by(.features | length) | "--extern=\(.name)=\(.file)"' "$work/artifacts" >"$work/externs"
    rustc=(rustc --edition 2024 --cap-lints allow -L "dependency=$built/deps" "@$work/externs")

    echo "==> the released Rust programs, on today's library"
    example=$(find "$release/source" -path '*/examples/quickstart.rs')
    "${rustc[@]}" -o "$work/quickstart" "$example"
    "${rustc[@]}" -o "$work/client" --test "$release/source/tests/client/main.rs"
    # That one expects a restart to forget who held what, which is no promise.
    "$work/client" --quiet --skip after_a_blind_recovery
}
