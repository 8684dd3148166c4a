#!/bin/sh
# Rewrites tests/metrics/recorded with the original packages, which it installs in a temporary environment.
set -eu
here=$(dirname "$0")
environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
"${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/pip" install --quiet --no-compile --requirement "$here/requirements.txt"
"$environment/bin/python" "$here/record.py"
