# shellcheck shell=bash
# The files of the test rigs, for on-sim, on-device and with-peer, which also run where there is no Rust.

die() {
  echo "${0##*/}: $*" >&2
  exit 2
}

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
files=(libefa_sim_fi.so libfake_cuda.so libpeer_shim.so efa-sim weft-sysfs)
# shellcheck disable=SC2034
device_files=(efa-device libefa_preload.so libshareable_cuda.so)
built=${EFA_SIM_PREBUILT:-}
# Debian's libfabric links a library that would turn an abort into an exit, and leave a file.
export IPATH_NO_BACKTRACE=1

build_stand_ins() {
  command -v cargo >/dev/null || die "there is no cargo; name a folder from on-sim --pack with --prebuilt"
  cargo build --quiet --manifest-path "$root/Cargo.toml" --target-dir "$target" \
    --package weft-efa-sim --package weft-fake-cuda --package weft-peer-shim --package weft-profiles \
    --package weft-efa-device --package weft-efa-preload --package weft-shareable-cuda
  built=$target/debug
}

# DMA-BUF needs libfabric 1.20, so a 2.x that is at hand beats the system's.
choose_libfabric() {
  local candidate newest
  for candidate in "${WEFT_LIBFABRIC:-}" "${LIBFABRIC_2:-}"; do
    if [[ $candidate ]]; then
      export WEFT_LIBFABRIC=$candidate
      return
    fi
  done
  newest=$(printf '%s\n' "$target"/tools/libfabric-2*/lib/libfabric.so.1 | sort --version-sort | tail -1)
  for candidate in "$built/libfabric.so.1" "$newest"; do
    if [[ -f $candidate ]]; then
      export WEFT_LIBFABRIC=$candidate
      return
    fi
  done
  echo "${0##*/}: using the system's libfabric; scripts/conda-prefix libfabric=2.6 gets a newer one" >&2
}

# Prints the PCI address of the first real GPU, if there is one and it is wanted.
real_gpu() {
  local ids
  [[ ${EFA_SIM_REAL_GPU:-1} != 0 ]] || return 0
  ids=$(nvidia-smi --query-gpu=pci.bus_id --format=csv,noheader 2>/dev/null) || return 0
  [[ ! $ids =~ [[:xdigit:]]{4}:[[:xdigit:]]{2}:[[:xdigit:]]{2}\.[0-7] ]] || echo "${BASH_REMATCH[0],,}"
}

find_stand_ins() {
  local file
  [[ $built ]] || build_stand_ins
  for file in "${files[@]}"; do
    [[ -f $built/$file ]] || die "$built has no $file; make the folder with on-sim --pack"
  done
  built=$(realpath "$built")
}

make_run_folder() {
  run=$(mktemp -d -t efa-sim.XXXXXX)
  trap 'rm -rf "$run"' EXIT
}

search_first() {
  export LD_LIBRARY_PATH=$1${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

use_stand_in_driver() {
  mkdir "$run/cuda"
  ln -s "$built/libfake_cuda.so" "$run/cuda/libcuda.so.1"
  search_first "$run/cuda"
}
