# Sourced by the other scripts: installs what is missing, and does nothing when nothing is.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

SERVER_PACKAGES=(btrfs-progs ca-certificates gpg libseccomp2 skopeo)

step() { printf '==> %s\n' "$*" >&2; }

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        fail "this step needs root, and sudo is not installed: $*"
    fi
}

# Shows a command's output only if it fails. Stdin is left for the user's own command.
quietly() {
    local output
    if ! output=$("$@" 2>&1 </dev/null); then
        printf '%s\n' "$output" | tail -n 40 >&2
        fail "this failed: $*"
    fi
}

has_package() {
    [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

install_packages() {
    # Elsewhere the names differ, and `pinfold doctor` says what to install.
    command -v apt-get >/dev/null || return 0
    local missing=() package
    for package in "$@"; do
        has_package "$package" || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    step "Installing ${missing[*]}"
    as_root true
    # One broken third-party source should not stop this; if ours is broken, the install says so.
    as_root apt-get update >/dev/null 2>&1 </dev/null || true
    quietly as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-remove \
        --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
}

# A Python that was built for old systems, as conda's is, lacks calls that the server needs.
find_python() {
    local candidate check='import ensurepip, os, sys
assert sys.version_info >= (3, 11)
if sys.platform == "linux":
    os.pidfd_open, os.memfd_create, os.posix_spawnp("true", ["true"], {}, setsid=True)'
    for candidate in {,/usr/bin/}python3{,.14,.13,.12,.11}; do
        if "$candidate" -c "$check" 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

make_venv() {
    local python
    if ! python=$(find_python); then
        install_packages python3 python3-venv
        # Ubuntu 22.04's own python3 is too old.
        find_python >/dev/null || install_packages python3.11-venv
        python=$(find_python) ||
            fail "Pinfold needs Python 3.11 or later, with its venv module. Install your distribution's, and run this again."
    fi
    step "Making .venv"
    quietly "$python" -m venv --clear "$venv"
}

# Runs a step unless it has already succeeded with these files as they are now.
unless_unchanged() {
    local work=$1 stamp=$venv/.$1 fingerprint
    shift
    fingerprint=$({ echo "$root"; cat "$@"; } | sha256sum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$fingerprint" ] && return
    "$work"
    echo "$fingerprint" >"$stamp"
}

install_dependencies() {
    step "Installing Python packages into .venv"
    quietly "$venv/bin/python" -m pip install --no-compile --requirement "$root/requirements.lock"
    # Beside the build of the guest, which leaves a core idle.
    "$venv/bin/python" -m compileall -qq "$venv/lib" >/dev/null 2>&1 </dev/null &
}

install_pinfold() {
    step "Compiling and installing Pinfold"
    quietly "$venv/bin/python" -m pip install --no-deps --no-build-isolation --editable "$root"
}

# Makes .venv and installs Pinfold there. With a suitable Python on the machine, it needs no root.
prepare_venv() {
    "$venv/bin/python" -c 'import pip' 2>/dev/null || make_venv
    unless_unchanged install_dependencies "$root/requirements.lock"
    unless_unchanged install_pinfold "$root"/{pyproject.toml,hatch_build.py} \
        "$root"/guest/{compile_flags.txt,{,*/,*/*/}*.[ch]} "$root"/{launcher/*.[ch],preload/*.c}
    local program
    for program in guest/pinfold-guest engines/container/pinfold-launcher \
        engines/container/pinfold-sleeps.so engines/microvm/pinfold-holes.so; do
        [ -f "$root/src/pinfold/host/$program" ] || install_pinfold
    done
    wait
}

prepare() {
    install_packages "${SERVER_PACKAGES[@]}" "$@"
    prepare_venv
}
