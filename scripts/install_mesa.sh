#!/usr/bin/env bash
# Puts Mesa's OpenCL into a folder of its own. A second run does nothing.
# Usage: install_mesa.sh FOLDER
set -euo pipefail
[[ -e $1/installed ]] && exit

"$(dirname "$0")/unpack_debian.sh" "$1" mesa-opencl-icd mesa-drm-shim
# Mesa has the paths of libclc and of clang's headers built in. Making them relative lets it find them in this folder.
sed -i 's|/usr/lib/clc/|usr//lib/clc/|g; s|/usr/lib/llvm-|usr//lib/llvm-|g' "$1"/usr/lib/*/libRusticlOpenCL.so.1.*
touch "$1/installed"
