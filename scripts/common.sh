# Sourced by the other scripts.
# shellcheck shell=bash
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
PATH=$PATH:/usr/sbin:/sbin
# The environments are installed uncompiled, and each test process would compile PyTorch again.
unset PYTHONDONTWRITEBYTECODE

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'dev: %s\n' "$1" >&2
  exit "${2:-1}"
}

# shellcheck source=scripts/packages/route.sh
source "$root/scripts/packages/route.sh"

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    command -v sudo >/dev/null || die "there is no sudo; as root, run: $*
Or put micromamba, mamba or conda on PATH, and the packages come from conda-forge."
    sudo "$@"
  fi
}

# A container often sees the host's devices in sysfs, but cannot open them.
host_has_devices() { compgen -G '/dev/infiniband/uverbs*' >/dev/null; }

median() {
  printf '%s\n' "$@" | sort -g |
    awk '{ v[NR] = $1 } END { print (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'
}

# The preset whose native module the Python package runs on.
python_preset=${SHARDWIRE_PRESET:-release}

# build_with_python TOOLS TARGET...: builds that preset, for the Python in the folder TOOLS.
build_with_python() {
  local build=$root/build/$python_preset
  [[ -e $build/build.ninja ]] ||
    cmake -S "$root" --preset "$python_preset" --log-level=WARNING >/dev/null
  cmake "$build" -DSHARDWIRE_PYTHON=ON -DPython_EXECUTABLE="$1/bin/python" \
    --log-level=WARNING >/dev/null
  cmake --build "$build" --target "${@:2}" --parallel "$(nproc)" >&2
}

# link_python_package SITE: the package as it is in the checkout, with the module and the command
# that were built.
link_python_package() {
  local build=$root/build/$python_preset
  rm -rf "$1/shardwire"
  mkdir -p "$1/shardwire/bin"
  ln -s "$root"/python/shardwire/* "$build"/python/_native*.so "$1/shardwire"
  ln -s "$build/bin/shardwire" "$1/shardwire/bin"
  # The entry points through which inference engines find it.
  mkdir -p "$1/shardwire-0.dist-info"
  printf 'Name: shardwire\nVersion: 0\n' >"$1/shardwire-0.dist-info/METADATA"
  sed -nE '/^\[project.entry-points/,/^$/{s/^\[project.entry-points./[/; s/"//g; p}' \
    "$root/pyproject.toml" >"$1/shardwire-0.dist-info/entry_points.txt"
}

# Sanitizers can crash at start under the wider address randomisation of newer kernels.
with_fixed_addresses() {
  if setarch --addr-no-randomize true 2>/dev/null; then
    setarch --addr-no-randomize "$@"
  else
    "$@"
  fi
}

# The project's files that match the given `find` tests, each ended by a NUL.
find_sources() {
  (cd "$root" && find . \( -path ./build -o -path ./dist -o -name '.?*' ! -name .ci \) -prune \
    -o -type f \( "$@" \) -printf '%P\0')
}

# Of the NUL-ended paths on standard input, those of C, C++ and CUDA files.
only_native() { grep -zE '\.(cpp|hpp|cu|c|h)$'; }

find_native_sources() { find_sources -true | only_native; }
