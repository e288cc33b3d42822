#!/usr/bin/env bash
# Builds .venv from a lock, after the Debian packages that are missing. A second run does nothing.
# Usage: install.sh runtime|dev
set -euo pipefail
cd "$(dirname "$0")/.."
level=$1
python=${PYTHON:-python3.11}

command -v "$python" >/dev/null || { echo "$python is missing. Install it, or set PYTHON." >&2; exit 1; }

missing=()
"$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3.11-venv)
while read -r needed_by package proof; do
  [[ $needed_by == runtime || $needed_by == "$level" ]] || continue
  command -v "$proof" >/dev/null || compgen -G "$proof" >/dev/null || missing+=("$package")
done < <(grep -v '^#' requirements/debian.txt)

if ((${#missing[@]})); then
  as_root=()
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing Debian packages: ${missing[*]}"
  if ! { "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null; }; then
    echo "Could not install them. As root, run: apt-get install ${missing[*]}" >&2
    # Converting works without the engines, but such jobs fail as not verified.
    [[ $level == runtime ]] || exit 1
  fi
fi

stamp=.venv/.installed-$level
wanted=$({ pwd; cat pyproject.toml "requirements/$level.txt"; } | sha256sum)
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
  echo "Installing Python packages from requirements/$level.txt"
  [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
  .venv/bin/python -m pip install -q --no-deps --no-compile -r "requirements/$level.txt"
  .venv/bin/python -m pip install -q --no-deps -e .
  # pip would compile on one core. Packages ship templates that are no valid Python, so errors don't count.
  .venv/bin/python -m compileall -qq -j 0 -x '/(tests?|ziglang)/' .venv/lib app workers converters || true
  echo "$wanted" >"$stamp"
fi

# The tests of .pt2 files need a PyTorch, apart from the project as a user's is.
if [[ $level == dev ]] && ! cmp -s requirements/pytorch.txt .venv/pytorch/installed; then
  echo "Installing PyTorch from requirements/pytorch.txt"
  "$python" -m venv .venv/pytorch
  .venv/pytorch/bin/python -m pip install -q -r requirements/pytorch.txt
  cp requirements/pytorch.txt .venv/pytorch/installed
fi

if [[ $level == dev ]]; then
  scripts/install_mesa.sh .venv/mesa
  # The tests' adbd, which Debian 12 doesn't package.
  [[ -e .venv/adbd/installed ]] || { scripts/unpack_debian.sh .venv/adbd adbd && touch .venv/adbd/installed; }
fi

# The tests' S3 server, which Debian doesn't package.
if [[ $level == dev && ! -x .venv/seaweedfs/bin/weed ]] && ! command -v weed >/dev/null; then
  command -v micromamba >/dev/null || { echo "The tests need SeaweedFS's weed, or micromamba to get it." >&2; exit 1; }
  echo "Installing SeaweedFS from conda-forge"
  micromamba create -q -y -p "$PWD/.venv/seaweedfs" -c conda-forge seaweedfs=4.18 >/dev/null
fi
