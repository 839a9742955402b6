# shellcheck shell=bash disable=SC2034
# Sourced by the other scripts. It moves to the top of the checkout, and gives them the places of
# things and a `need_*` function for each prerequisite, which installs only what is missing.
set -euo pipefail

CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$(dirname "${BASH_SOURCE[0]}")/../target}")
export CARGO_TARGET_DIR
CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$PATH:${CARGO_HOME:-${HOME:-}/.cargo}/bin:/usr/sbin:/sbin

dist=$CARGO_TARGET_DIR/dist
tools=$CARGO_TARGET_DIR/tools
packages=$CARGO_TARGET_DIR/packages
library=libnccl-net-weft.so

# The oldest glibc that a portable build loads on.
glibc=2.28

# Pinned, so that a new release cannot fail a commit that passed.
libfabric_2=libfabric=2.6
older_libfabrics=(libfabric=1.22.0 libfabric=2.1 libfabric=2.3)
link_checker=lychee=0.23.0
rattler=py-rattler==0.30.0

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# is_on VARIABLE: whether the variable is set to 1, yes, on or true.
is_on() {
  local value=${!1:-0}
  case ${value,,} in
    1 | yes | on | true) return 0 ;;
    0 | no | off | false) return 1 ;;
    *) die "$1 takes 1 or 0, not '$value'" ;;
  esac
}

# workspace_says KEY: prints the value of that key in the workspace's Cargo.toml.
workspace_says() { sed -n "s/^$1 = \"\(.*\)\"/\1/p" Cargo.toml; }

# check COMMAND...: runs the command, and keeps a failure for report_checks, so that one run shows all.
failed=()
check() {
  say "$*"
  "$@" || failed+=("$*")
}

report_checks() {
  ((${#failed[@]} == 0)) || die "these failed:$(printf '\n  %s' "${failed[@]}")"
}

# Prints the project's files, each ended by a NUL, new ones included.
source_files() {
  local file
  git ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
    [[ ! -f $file ]] || printf '%s\0' "$file"
  done
}

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
((EUID == 0)) || apt=(sudo "${apt[@]}")

apt_update() {
  have apt-get || return 1
  # One broken source fails the update, though the others may have all that we need.
  "${apt[@]}" update >&2 || say "apt-get update failed; trying with the lists at hand"
}

apt_install() {
  have apt-get || die "this needs what Debian calls $*; install that and run it again"
  local by_hand="run this as root, then try again: apt-get update && apt-get install $*"
  ((EUID == 0)) || have sudo || die "packages are missing and there is no sudo; $by_hand"
  say "installing $*"
  apt_update
  "${apt[@]}" install -y --no-install-recommends "$@" >&2 || die "could not install $*; $by_hand"
}

# need_command COMMAND [PACKAGE]
need_command() { have "$1" || apt_install "${2:-$1}"; }

need_checkout() {
  need_command git
  git rev-parse --git-dir >/dev/null || die "this needs a git checkout"
}

need_rust() {
  local least found
  least=$(workspace_says rust-version)
  have cargo || die "this needs Rust $least or newer, and cargo is not on the PATH"
  found=$(cargo --version | cut -d ' ' -f 2)
  printf '%s\n' "$least" "$found" | sort --version-sort --check=quiet ||
    die "this needs Rust $least or newer, not $found; try: rustup update"
  # A compiler without the C library's start files cannot link.
  [[ $(cc -print-file-name=crti.o 2>/dev/null) == /* ]] || apt_install gcc libc6-dev
}

# need_cargo SUBCOMMAND COMPONENT
need_cargo() {
  cargo "$1" --version &>/dev/null || rustup component add "$2" || die "this needs $2"
}

# have_library PREFIX: whether the loader finds a library whose name starts with PREFIX.
have_library() {
  local folders folder
  IFS=: read -ra folders <<<"${LD_LIBRARY_PATH:-}"
  for folder in "${folders[@]}"; do
    ! compgen -G "$folder/$1*" >/dev/null || return 0
  done
  [[ $(ldconfig -p) == *$'\t'"$1"* ]]
}

# Leaves a libfabric where the plugin looks for one, or names one in WEFT_LIBFABRIC.
need_libfabric() {
  if [[ ${WEFT_LIBFABRIC:-} ]] || compgen -G '/opt/amazon/efa/lib*/libfabric.so.1' >/dev/null; then
    return
  fi
  have_library libfabric.so.1 || apt_install libfabric1
  local packaged prefix
  packaged=$(dpkg-query -W -f '${Version}' libfabric1 2>/dev/null) || return 0
  if [[ $packaged ]] && dpkg --compare-versions "$packaged" lt 1.17; then
    say "the system's libfabric $packaged is older than 1.17; using conda-forge's"
    prefix=$(scripts/conda-prefix "$libfabric_2")
    export WEFT_LIBFABRIC=$prefix/lib/libfabric.so.1
  fi
}

# Prints the path of a sysroot that holds only the oldest supported glibc.
old_system() {
  local machine prefix
  machine=$(uname -m)
  [[ $machine =~ ^(x86_64|aarch64)$ ]] || die "portable builds are for x86_64 and aarch64, not $machine"
  prefix=$(scripts/conda-prefix "sysroot_linux-${machine#x86_}=$glibc") || return
  echo "$prefix/$machine-conda-linux-gnu/sysroot"
}

# need_venv FOLDER REQUIREMENT...
need_venv() {
  local folder=$1
  shift
  # A virtual environment stops working when it is moved, so the stamp records its path too.
  [[ $(cat "$folder/installed" 2>/dev/null) != "$folder $*" ]] || return 0
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv ca-certificates
  say "installing $* in $folder"
  python3 -m venv --clear "$folder"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
  echo "$folder $*" >"$folder/installed"
}

# link_ofi_names FOLDER: gives the plugin there every file name that aws-ofi-nccl installs.
link_ofi_names() {
  local name
  for name in net net-ofi net-aws-ofi tuner-ofi tuner-aws-ofi ofi-tuner; do
    ln --symbolic --force --no-target-directory "$library" "$1/libnccl-$name.so"
  done
}
