#!/bin/bash
# Install the committed code in each way that a user might, outside the checkout, and train with it.
# It does so on the oldest Python with the oldest NumPy and SciPy, then on the newest of all three.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" source
python -m build --quiet --sdist --no-isolation --outdir . source
python source/tools/requirements.py oldest >oldest.txt
touch newest.txt
export PIP_CACHE_DIR=$scratch/cache PIP_QUIET=1 # the cache lets one build serve sdist and wheel

# The empty environment hides every compiler, and the checkout.
train() {
    echo "== $versions, from $1"
    env/bin/pip install --constraint "$versions.txt" "$1" tqdm
    env -i PATH="$PWD/env/bin" python source/examples/demo.py --steps 30 --restart | tee demo.log
    grep -q CpuBackend demo.log
    env/bin/pip freeze --verbose | grep -iE '^(numpy|scipy)=='
    env/bin/pip uninstall --yes backendops
}

test_install_methods() {
    versions=$2
    rm -rf env plain repaired
    "$1" -m venv env
    train "file://$(realpath backendops-*.tar.gz)"
    env/bin/pip wheel --no-deps --wheel-dir plain backendops-*.tar.gz
    train "file://$(realpath plain/*.whl)"
    auditwheel repair --wheel-dir repaired plain/*.whl
    train "file://$(realpath repaired/*.whl)"
    train "git+file://$scratch/source"
}

test_install_methods "${OLDEST_PYTHON:-python3.11}" oldest
test_install_methods "${NEWEST_PYTHON:-python3.13}" newest
