#!/usr/bin/env bash
# Installs a wheel and the git URL outside the checkout. Both must give the same files, which must run a
# task, offer the backend, and claim only the name fusedbn.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$repository" clone
pip wheel -q --no-deps --wheel-dir wheel ./clone
rm -rf clone
python "$repository/.ci/check_keeps_torch.py" wheel/fusedbn-*.whl

# With no import of fusedbn, so that only the entry point can supply it.
use_backend='
import torch
layer, x = torch.nn.BatchNorm1d(3), torch.randn(8, 3)
compiled = torch.compile(layer, backend="fusedbn", fullgraph=True, options={"inductor": False})
torch.testing.assert_close(compiled(x), layer(x))'

pip install -q --no-deps --no-compile --target site wheel/fusedbn-*.whl
pip install -q --no-deps --no-compile --target site_from_git "git+file://$repository"
diff -r --exclude=RECORD --exclude=direct_url.json site site_from_git

claimed=$(ls site | grep -v -e '^bin$' -e '\.dist-info$')
[ "$claimed" = fusedbn ] || { echo "the wheel claims: $claimed"; exit 1; }
diff -r "$repository/extensions/csrc" site/fusedbn/extensions/csrc
export PYTHONPATH=site
site/bin/fusedbn-bench --task batch_renorm --size tiny >/dev/null
site/bin/fusedbn-build --info | grep "^fusedbn .* in $work/site/" >/dev/null
python -c "$use_backend"
echo "the wheel and the git URL install the same files, and those run"
