# Sourced by the other scripts.
# shellcheck shell=bash
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
PATH=$PATH:/usr/sbin:/sbin

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'dev: %s\n' "$1" >&2
  exit "${2:-1}"
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    command -v sudo >/dev/null || die "there is no sudo; as root, run: $*"
    sudo "$@"
  fi
}

# The project's files that match the given `find` tests, each ended by a NUL.
find_sources() {
  (cd "$root" && find . \( -path ./build -o -path ./dist -o -name '.?*' ! -name .ci \) -prune \
    -o -type f \( "$@" \) -printf '%P\0')
}

find_native_sources() {
  find_sources -name '*.cpp' -o -name '*.hpp' -o -name '*.cu' -o -name '*.c' -o -name '*.h'
}
