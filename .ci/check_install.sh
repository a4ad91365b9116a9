#!/usr/bin/env bash
# In an empty environment, installs a wheel as the README does, with whatever torch is newest. So the next
# release of PyTorch shows here first. The git URL must give the same files, which claim only the name fusedbn.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$repository" clone
pip wheel -q --no-deps --wheel-dir wheel ./clone
rm -rf clone
wheel=$(echo wheel/fusedbn-*.whl)
python "$repository/.ci/check_keeps_torch.py" "$wheel"

by_pip() { pip install --dry-run "$@" | grep '^Would install' | grep -oP ' torch-\K\S+'; }
by_uv() { uv pip install --dry-run "$@" 2>&1 | grep -oP '\+ torch==\K\S+'; }
same() { [ -n "$2" ] && [ "$2" = "$3" ] || { echo "$1 takes torch '$2', but the newest is '$3'"; exit 1; }; }
for extras in nvcc nvcc,test; do
  same "uv with [$extras]" "$(by_uv "$wheel[$extras]")" "$(by_uv torch)"
done
newest=$(by_pip --no-deps torch)
pip install -q --no-compile "$wheel[nvcc]"
same pip "$(python -c "import importlib.metadata as m; print(m.version('torch'))")" "$newest"

pip install -q --no-deps --no-compile --target site "$wheel"
pip install -q --no-deps --no-compile --target site_from_git "git+file://$repository"
diff -r --exclude=RECORD --exclude=direct_url.json site site_from_git
claimed=$(ls site | grep -v -e '^bin$' -e '\.dist-info$')
[ "$claimed" = fusedbn ] || { echo "the wheel claims: $claimed"; exit 1; }
diff -r "$repository/extensions/csrc" site/fusedbn/extensions/csrc

fusedbn-bench --task batch_renorm --size tiny >/dev/null
fusedbn-build --info >info
grep "^fusedbn .* in $VIRTUAL_ENV/" info
grep "^nvcc  *$VIRTUAL_ENV/.*wgmma on 9.0" info || { cat info; echo "this torch's compiler gets no wgmma"; exit 1; }
TORCHINDUCTOR_VEC_ISA_OK=0 python "$repository/.ci/check_newest_torch.py"
pip install -q --no-compile pytest hypothesis
cp -r "$repository/tests" .
pytest -q -p no:cacheprovider -W ignore tests/test_missing_names.py::test_this_pytorch_has_every_name
echo "the wheel and the git URL install the same files, and those run on torch $newest"
