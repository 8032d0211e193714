#!/usr/bin/env bash
# Installs a wheel, then the committed tree through git, and uses each from outside the checkout,
# with a compiler and without.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

small=(--batch-size 1 --seq-len 64 --steps 1 --budget 50%)

try() {
    rm -rf env cache
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install --quiet -c "$root/constraints.txt" "$1"
    RETAPE_CACHE_DIR=$work/cache env/bin/retape profile "${small[@]}" >out
    grep bit-identical out
    grep "with the C++ engine" out
    RETAPE_CACHE_DIR=$work/cache env/bin/python - <<'PY'
import warnings

import retape
import torch

warnings.simplefilter("error", retape.RetapeWarning)  # the fallback without a build warns
w = torch.ones((), requires_grad=True)
h = w * 2
out = h * w
retape.cut(h)
out.backward()
assert w.grad == 2
print("cut builds")
PY
    # With nothing on the path there is no compiler, and with a new cache no earlier build.
    PATH=$work/env/bin CXX= RETAPE_CACHE_DIR=$work/empty retape profile "${small[@]}" >out 2>&1
    grep bit-identical out
    grep "without the C++ engine" out
}

"${PYTHON:-python3}" -m pip wheel --quiet --no-deps -w wheels "$root"
try wheels/retape-*.whl
try "git+file://$root"
