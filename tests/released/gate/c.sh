# The C library's promises, for scripts/test-released.
# shellcheck shell=bash disable=SC2154 # That script sets the variables.

# With no run path, so that LD_LIBRARY_PATH decides which library it gets.
compile_c_program() {
    local release=$1
    cc -std=c99 -D_GNU_SOURCE -pthread -o "$release/story" "$release"/source/ffi/tests/c/{harness,story}.c \
        -I "$release/prefix/include" -L "$release/prefix/lib" -lheirlock
}

check_c_program() {
    local release=$1 server key
    key=$(mktemp -d -p "$work")/key
    "$release/heirlock" keygen --output "$key"
    [[ $(LD_LIBRARY_PATH=$work/prefix/lib ldd "$release/story") == *"=> $work/prefix/lib/libheirlock."* ]] ||
        fail "the released C program does not load today's library"
    for server in "$built/heirlock" "$release/heirlock"; do
        run env LD_LIBRARY_PATH="$work/prefix/lib" "$release/story" "$server" "$key" "$(mktemp -d -p "$work")"
    done
}

check_c_abi() {
    local release=$1 missing
    local old=$release/prefix new=$work/prefix
    echo "==> abidiff: the libraries' sonames and symbols"
    abidiff --no-added-syms --drop-private-types {"$old","$new"}/lib/libheirlock.so

    echo "==> abidiff: the headers' types and signatures"
    build_stub "$work/old.so" <"$old/include/heirlock.h"
    diff <(symbols "$work/old.so") <(symbols "$old/lib/libheirlock.so") || fail "the stub lacks a function"
    without_new_options "$old/include/heirlock.h" "$new/include/heirlock.h" | build_stub "$work/new.so"
    # A harmless change, such as a member's new name, still breaks a program that is compiled again.
    abidiff --no-added-syms --harmless "$work/old.so" "$work/new.so"

    echo "==> the headers' constants"
    missing=$(comm -23 <(constants "$old/include/heirlock.h") <(constants "$new/include/heirlock.h"))
    [[ -z $missing ]] || fail "today's header has changed or lost:"$'\n'"$missing"
}

# The real libraries' debug info has no C types. So this reads a header, gives each function an
# empty body, and compiles that.
build_stub() {
    cc -E -P -x c - | sed --null-data 's/\(heirlock_[a-z0-9_]*([^;]*)\);/\1 {}/g' |
        cc -g -w -shared -fPIC -o "$1" -x c -
}

# `heirlock_options` may grow at its end. This prints the second header, with that struct cut after
# as many members as it has in the first.
without_new_options() {
    awk '/^} heirlock_options;/ { inside = 0 }
         inside && /^ *[^ \/].*;$/ && ++members[FILENAME] > members[ARGV[1]] { next }
         /^typedef struct heirlock_options {/ { inside = 1 }
         FILENAME == ARGV[2]' "$1" "$2"
}

symbols() { nm --dynamic --defined-only --just-symbols "$1"; }
constants() { cc -E -dM "$1" | grep '^#define HEIRLOCK_' | sort; }
