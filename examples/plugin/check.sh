#!/bin/sh
# Install a backendops wheel and this plugin into a clean environment, and test the plugin there.
set -eu

wheel=$(realpath "${1:?usage: check.sh BACKENDOPS_WHEEL}")
plugin=$(dirname "$(realpath "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

cp -R "$plugin" plugin # pip builds in the source directory
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "$wheel[demo]" ./plugin

export BACKENDOPS_BACKEND=numexpr
env/bin/backendops info
env/bin/backendops check
env/bin/python "$plugin/../demo.py" --steps 20 | tee demo.log
grep -q NumexprBackend demo.log
