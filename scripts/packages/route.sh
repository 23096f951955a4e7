# Sourced by common.sh. Settles SHARDWIRE_PACKAGES, which says where compilers and libraries come
# from: debian, conda (conda-forge) or system (whatever is installed).
# shellcheck shell=bash

cache=${XDG_CACHE_HOME:-${HOME:-}/.cache}/shardwire

# The sysroot sets the oldest glibc that the wheel runs on, and CUDA the oldest driver.
conda_compiler="gxx=14 sysroot_linux-${HOSTTYPE/x86_64/64}=2.28"
# Each group is an environment of its own, which never changes once it is made.
declare -A conda_groups=(
  [build]="$conda_compiler gcc binutils cmake=4.4 make ninja ccache pkg-config patchelf
           libboost-devel=1.91 rdma-core flatbuffers=25.12 openssl=3 cli11=2.7 fmt=12 ucx=1.22 gmock=1.17
           libfabric=2.6 cuda-version=12.9 cuda-nvcc-impl cuda-cudart-dev"
  # That release has its headers in the one package, and they serve for all later ones.
  [headers]="libfabric=1.15"
  [test]="etcd"
  [fuzz]="$conda_compiler clangxx=19 compiler-rt=19"
  [format]="clang-format-19"
  [lint]="$conda_compiler clang-tools=22 clang-22 shellcheck"
  [reference]="doxygen"
  [rust]="rust"
)

# conda_prefix SPEC...: where the environment of these packages lies, once it is made.
conda_prefix() {
  local digest
  digest=$(sha256sum <<<"$*")
  echo "$cache/conda-${digest:0:12}"
}

conda_program() { type -P micromamba || type -P mamba || type -P conda || type -P "${CONDA_EXE:-conda}"; }

# Prints 12 or 13 on those releases of Debian, and fails on any other system.
debian_release() {
  type -P dpkg-query >/dev/null && grep -qsx ID=debian /etc/os-release &&
    grep -oP '^VERSION_ID="\K1[23](?=")' /etc/os-release
}

can_become_root() {
  ((EUID == 0)) && return
  type -P sudo >/dev/null && { [[ " $(id -nG) " == *" sudo "* ]] || sudo -n true 2>/dev/null; }
}

if [[ -z ${SHARDWIRE_PACKAGES:-} ]]; then
  SHARDWIRE_PACKAGES=conda
  # With neither root nor conda, Debian's packages may still be there already.
  if debian_release >/dev/null && { can_become_root || ! conda_program >/dev/null; }; then
    SHARDWIRE_PACKAGES=debian
  fi
fi
export SHARDWIRE_PACKAGES

use_conda() {
  local group prefix
  for group in "${!conda_groups[@]}" build; do
    # shellcheck disable=SC2086 # A list of words.
    prefix=$(conda_prefix ${conda_groups[$group]})
    PATH=$prefix/bin:$PATH
  done
  export SHARDWIRE_CONDA_PREFIX=$prefix CC=$prefix/bin/gcc CXX=$prefix/bin/g++
  prefix=$(conda_prefix "${conda_groups[headers]}")
  export CMAKE_INCLUDE_PATH=$prefix/include${CMAKE_INCLUDE_PATH:+:$CMAKE_INCLUDE_PATH}
  export CMAKE_PREFIX_PATH=$SHARDWIRE_CONDA_PREFIX${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
}

case $SHARDWIRE_PACKAGES in
  conda) [[ -n ${SHARDWIRE_CONDA_PREFIX:-} ]] || use_conda ;;
  debian | system) ;;
  *) die "SHARDWIRE_PACKAGES is '$SHARDWIRE_PACKAGES'; use debian, conda or system" 2 ;;
esac
