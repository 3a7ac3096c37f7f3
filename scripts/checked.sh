# The build that the tests share. Naming the same packages each time spares cargo from building twice.
# shellcheck shell=bash disable=SC2034
everything=(--locked --profile checked --workspace --exclude heirlock-compare --exclude heirlock-fuzz --all-features)
built=$(realpath -m "${CARGO_TARGET_DIR:-target}/checked")
