# shellcheck shell=bash
# Sourced by on-sim and on-device, which take the same arguments and set up the same machine.

# shellcheck source=scripts/stand-ins.sh
source "$(dirname "${BASH_SOURCE[0]}")/stand-ins.sh"

usage() {
  cat >&2 <<USAGE
usage: ${0##*/} [--prebuilt DIR] [--counts] PROFILE COMMAND...
       ${0##*/} --pack DIR

  --prebuilt DIR  take the rig from DIR (or \$EFA_SIM_PREBUILT) instead of building it
  --counts        print each NIC's counts to stderr when the command has ended
  --pack DIR      build the simulator and the device, unless they are prebuilt, and copy them to DIR
USAGE
  exit 2
}

# Leaves the profile in EFA_SIM_PROFILE, and the rest in `command`.
read_arguments() {
  counts=
  while [[ ${1:-} == -* ]]; do
    case $1 in
      --counts) counts=yes ;;
      --prebuilt)
        (($# >= 2)) || usage
        built=$2
        shift
        ;;
      --pack)
        (($# == 2)) || usage
        files+=("${device_files[@]}")
        [[ $built ]] || build_stand_ins
        mkdir -p "$2"
        cp "${files[@]/#/$built/}" "$2"
        exit
        ;;
      *) usage ;;
    esac
    shift
  done
  (($# >= 2)) || usage
  export EFA_SIM_PROFILE=$1
  command=("${@:2}")
}

# Leaves in `gpu` the address of the real GPU, or nothing where the stand-in driver serves.
set_up_machine() {
  find_stand_ins
  # A with-peer in the command takes the same files.
  export EFA_SIM_PREBUILT=$built
  make_run_folder
  mkdir "$run/bin"
  ln -s "$built/efa-sim" "$run/bin/efa-sim"
  export PATH=$run/bin:$PATH
  export EFA_SIM_DIR=${EFA_SIM_DIR:-$run/network} EFA_SIM_SEED=${EFA_SIM_SEED:-1}
  export FI_TCP_IFACE=lo NCCL_SOCKET_IFNAME=lo
  gpu=$(real_gpu)
  "$built/weft-sysfs" "$EFA_SIM_PROFILE" "$run/sys" ${gpu:+--gpu "$gpu"}
  export WEFT_SYSFS_ROOT=$run/sys
  choose_libfabric
  [[ -z $gpu ]] || return 0
  use_stand_in_driver
  FAKE_CUDA_PCI_BUS_IDS=${FAKE_CUDA_PCI_BUS_IDS:-$("$built/efa-sim" gpus "$EFA_SIM_PROFILE")}
  export FAKE_CUDA_PCI_BUS_IDS
}

# run_command WRAPPER...: runs the user's command, and exits as it did.
run_command() {
  local status=0
  "$@" "${command[@]}" || status=$?
  [[ -z $counts ]] || efa-sim counts >&2
  exit "$status"
}
