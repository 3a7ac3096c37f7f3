# What the scripts share: failing, showing a step, and installing Debian packages.
# shellcheck shell=bash

fail() {
    echo "$0: $*" >&2
    exit 1
}

run() {
    echo "==> $*"
    "$@"
}

# Each argument is PACKAGE:FILE. A package counts as installed if FILE is a command on the PATH or
# an absolute path that exists, wherever it came from. If `update_lists` is set, apt's lists are
# updated even when nothing is missing.
install_packages() {
    local entry file missing=() as_root=()
    for entry in "$@"; do
        file=${entry#*:}
        if ! command -v "$file" >/dev/null && [[ $file != /* || ! -e $file ]]; then
            missing+=("${entry%%:*}")
        fi
    done
    ((${#missing[@]})) || [[ -n ${update_lists:-} ]] || return 0

    command -v apt-get >/dev/null ||
        fail "there is no apt-get; install your system's packages for: ${missing[*]}"
    if ((EUID != 0)); then
        command -v sudo >/dev/null ||
            fail "there is no sudo; as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    run "${as_root[@]}" apt-get update
    if [[ " ${missing[*]} " == *" qemu-system-x86 "* ]]; then
        # It would remove a qemu-utils of another release, such as a backport.
        missing+=("qemu-utils=$(apt-cache policy qemu-system-x86 | awk '/Candidate:/ { print $2 }')")
    fi
    run "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install --yes --no-install-recommends --allow-downgrades "${missing[@]}"
}
