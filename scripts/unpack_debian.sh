#!/usr/bin/env bash
# Unpacks packages of Debian 13 and its backports into a folder, with all their dependencies, down to the C library.
# It needs no root and installs no system package.
# Usage: unpack_debian.sh FOLDER PACKAGE...
set -euo pipefail
root=$(realpath -m "$1")
shift

mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$' || true)}
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
[[ -n $mirror ]] || { echo "apt knows no Debian mirror. Set DEBIAN_MIRROR to one." >&2; exit 1; }
[[ -e $keyring ]] || { echo "Debian's keys are missing. Install debian-archive-keyring." >&2; exit 1; }

# An apt that believes nothing is installed downloads all that the packages depend on.
apt=$(mktemp -d)
trap 'rm -rf "$apt"' EXIT
mkdir -p "$apt"/{lists/partial,archives/partial,empty} "$root"
touch "$apt/status"
for suite in trixie trixie-backports; do
  echo "deb [signed-by=$keyring] $mirror $suite main"
done >"$apt/sources.list"
options=(
  -qq -o "Dir::State::lists=$apt/lists" -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt"
  -o "Dir::State::extended_states=$apt/extended_states" -o "Dir::Etc::sourcelist=$apt/sources.list"
  -o "Dir::Etc::sourceparts=$apt/empty" -o "Dir::Etc::preferencesparts=$apt/empty"
  -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
)

echo "Unpacking $* into $root"
apt-get "${options[@]}" --error-on=any update
apt-get "${options[@]}" install --download-only --no-install-recommends -y -t trixie-backports "$@"
for package in "$apt"/archives/*.deb; do
  dpkg-deb --extract "$package" "$root"
done
