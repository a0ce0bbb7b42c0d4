#!/usr/bin/env bash
# build.sh BUILD OUTPUT: makes a wheel of a finished build, with the libraries that it links bundled.
# It needs requirements/package.txt on PATH.
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
build=$(realpath "$1")
output=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

ldd "$build"/bin/{shunter,shunterd,shunter-worker,shunter-module} |
  awk -v folder="*/$(uname -m)-linux-gnu/" '$2 == "=>" { print folder $1 }' | sort -u |
  xargs dpkg-query --search | cut -d: -f1 | sort -u |
  while read -r package; do
    printf '\n==== %s\n\n' "$package"
    cat "/usr/share/doc/$package/copyright"
  done >"$work/LIBRARIES"

python3 -m pip wheel -q --disable-pip-version-check --no-deps --no-build-isolation -w "$work" "$root" \
  --config-settings cmake.define.SHUNTER_BUILD="$build" \
  --config-settings cmake.define.SHUNTER_NOTICES="$work/LIBRARIES"
auditwheel repair --strip -w "$output" "$work"/*.whl 2>"$work/log" || {
  cat "$work/log" >&2
  exit 1
}
