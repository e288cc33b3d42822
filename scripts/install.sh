#!/usr/bin/env bash
# Installs the missing Debian packages, and builds .venv from a lock file. A second run does nothing.
# Usage: install.sh runtime|dev|all. Each level includes the ones before it.
set -euo pipefail
cd "$(dirname "$0")/.."
level=$1
python=${PYTHON:-python3.11}

install_debian_packages() {
  local missing=() as_root=()
  "$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3.11-venv)
  while read -r needed_by package proof; do
    [[ $needed_by == runtime || $level != runtime ]] || continue
    command -v "$proof" >/dev/null || compgen -G "$proof" >/dev/null || missing+=("$package")
  done < <(grep -v '^#' requirements/debian.txt)
  ((${#missing[@]})) || return 0

  ((EUID == 0)) || as_root=(sudo)
  echo "Installing Debian packages: ${missing[*]}"
  if ! { "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null; }; then
    echo "Could not install them. As root, run: apt-get install ${missing[*]}" >&2
    # Converting works without the engines, but such jobs fail as not verified.
    [[ $level == runtime ]] || exit 1
  fi
}

# Takes the name of the lock file: runtime or dev.
install_python_packages() {
  local stamp=.venv/.installed-$1 wanted
  wanted=$({ pwd; cat pyproject.toml "requirements/$1.txt"; } | sha256sum)
  [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]] || return 0

  echo "Installing Python packages from requirements/$1.txt"
  [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
  .venv/bin/python -m pip install -q --no-deps --no-compile -r "requirements/$1.txt"
  .venv/bin/python -m pip install -q --no-deps -e .
  # pip would compile on one core. Errors are ignored, because packages ship templates that are not valid Python.
  .venv/bin/python -m compileall -qq -j 0 -x '/(tests?|ziglang)/' .venv/lib app workers converters || true
  echo "$wanted" >"$stamp"
}

# Installs requirements/$1.txt into .venv/pytorch, which is separate from the project's environment, as a user's is.
install_beside_pytorch() {
  local stamp=.venv/pytorch/installed-$1
  ! cmp -s "requirements/$1.txt" "$stamp" || return 0

  echo "Installing Python packages from requirements/$1.txt"
  [[ -x .venv/pytorch/bin/pip ]] || "$python" -m venv .venv/pytorch
  .venv/pytorch/bin/python -m pip install -q --no-compile -r "requirements/$1.txt" # The tests import only a part.
  cp "requirements/$1.txt" "$stamp"
}

install_test_tools() {
  install_beside_pytorch pytorch
  [[ $level == dev ]] || install_beside_pytorch transformers
  scripts/install_mesa.sh .venv/mesa
  if [[ ! -e .venv/adbd/installed ]]; then # Debian 12 has no adbd.
    scripts/unpack_debian.sh .venv/adbd adbd
    touch .venv/adbd/installed
  fi
}

command -v "$python" >/dev/null || { echo "$python is missing. Install it, or set PYTHON." >&2; exit 1; }
install_debian_packages
if [[ $level == runtime ]]; then
  install_python_packages runtime
else
  # Each half keeps one core busy, so they run side by side. Both would otherwise race to create the folder.
  mkdir -p .venv
  install_test_tools &
  trap wait EXIT
  install_python_packages dev
  wait $!
fi
