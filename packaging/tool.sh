#!/usr/bin/env bash
# Prints the path of a program: from the PATH, or else from conda-forge. Usage: tool.sh PROGRAM [PACKAGE]
set -euo pipefail
program=$1 package=${2:-$1}
command -v "$program" && exit
cache=${XDG_CACHE_HOME:-$HOME/.cache}/keelson
prefix=$cache/$package
mkdir -p "$cache"
exec 9>"$cache/tools.lock"
flock 9
if [[ ! -x $prefix/bin/$program ]]; then
  if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "$program is not installed, and there is no micromamba, mamba or conda to fetch it; install one of them" >&2
    exit 1
  fi
  rm -rf "$prefix"
  "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$prefix" "$package" >&2
fi
echo "$prefix/bin/$program"
