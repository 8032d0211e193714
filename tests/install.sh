#!/usr/bin/env bash
# Installs a wheel, then the committed tree through git, each into a clean environment. Each has to
# run tests/install_job.py and the command line outside the checkout, with a compiler and without.
set -euo pipefail
unset PYTHONPATH RETAPE_NO_EXTENSION
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$root/tests/install_job.py" job.py

# Builds are cached by the hash of their source. So the second install finds those of the first
# only if it holds the same C++.
with_compiler() {
    PATH=$work/env/bin:$PATH RETAPE_CACHE_DIR=$work/cache "$@"
}

# With nothing else on the path there is no compiler, and with another cache no earlier build.
without_compiler() {
    PATH=$work/env/bin CXX= RETAPE_CACHE_DIR=$work/empty "$@"
}

check() {
    echo "== $1"
    rm -rf env
    "$python" -m venv env
    env/bin/pip install --quiet --no-compile -c "$root/constraints.txt" "$1"
    for way in with without; do
        "${way}_compiler" python job.py "$way"
        "${way}_compiler" retape profile --batch-size 1 --seq-len 64 --steps 1 --budget 50% >out
        grep bit-identical out
        grep "$way the C++ engine" out
    done
}

"$python" -m pip wheel --quiet --no-deps -w wheels "$root"
check wheels/retape-*.whl
check "git+file://$root"
