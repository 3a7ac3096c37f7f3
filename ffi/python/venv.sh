# What scripts/test-python and benches/run share. Source it from the top of the checkout.
# shellcheck shell=bash
source scripts/packages.sh

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONDONTWRITEBYTECODE=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# Puts the pinned tools first on the PATH. HEIRLOCK_VENV names a directory to keep them in.
enter_venv() {
    local venv
    venv=$(realpath -m "${HEIRLOCK_VENV:-$work/venv}")
    [[ -x $venv/bin/pip ]] || run python3 -m venv "$venv" || fail "install python3-venv"
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
    run pip install --quiet --requirement ffi/python/requirements.txt
}

# The argument is cargo's profile.
install_wheel() {
    run maturin build --quiet --locked --profile "$1" --manifest-path ffi/python/Cargo.toml --out "$work/wheels"
    run pip install --quiet --force-reinstall --no-deps "$work"/wheels/heirlock-*-abi3-*.whl
}
