"""A machine of the test's own: stand-ins for the sources, the CUDA toolkits and the GPUs."""

import os
import subprocess

import pytest
import torch

from fusedbn.extensions import build, toolchain

SOURCES = {
    "core.cu": "int base() { return 40; }",
    "top.cpp": 'int base(); extern "C" int answer() { return base() + 2; }',
}
# It logs its arguments, and hands the last four (-c IN -o OUT) to g++.
NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, V{version}" && exit
[ "$1" = --list-gpu-code ] && printf 'sm_%s\\n' {known} && exit
echo "$@" >> '{home}/calls'
[ -n '{complaint}' ] && echo '{complaint}' && exit 1
case "$*" in *-cubin*) for last; do :; done; touch "$last"; exit;; esac
shift $(($# - 4))
exec g++ -x c++ -fPIC "$@"
"""


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.cache, self.patch, self.homes = folder, folder / "a cache", monkeypatch, []
        for name in list(os.environ):
            if name.startswith(("CUDA_HOME", "CUDA_PATH", "NVCC_", "TORCH_CUDA_ARCH_LIST", "CXX")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("FUSEDBN_CACHE", str(self.cache))
        monkeypatch.setattr(toolchain, "_usual_homes", lambda: self.homes)
        monkeypatch.setattr(build, "read_sources", lambda: SOURCES)
        # A library named as the real core would stand in for it, once this process had loaded it.
        monkeypatch.setattr(build, "NAMESPACE", "stand_in")
        monkeypatch.setattr(build, "CORE", ["core.cu"])
        monkeypatch.setattr(build, "EXTENSIONS", {"top": ["top.cpp"]})
        monkeypatch.setitem(build._FLAGS, "link", ["-Wl,-rpath,$ORIGIN"])  # without torch's, which are slow
        self.has(torch_cuda="13.0")

    def has(self, *gpus, driver=None, torch_cuda=None):
        self.patch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        self.patch.setattr(torch.cuda, "get_device_capability", lambda index: divmod(gpus[index], 10))
        self.patch.setattr(torch.cuda, "get_device_name", lambda index: "A GPU")
        self.patch.setattr(toolchain, "driver_cuda", lambda: driver)
        if torch_cuda:
            self.patch.setattr(torch.version, "cuda", torch_cuda)

    def toolkit(self, version, complaint="", known="75 80 86 89 90 100 103 120"):
        home = self.folder.resolve() / f"cuda{len(self.homes)}"
        for part in ("bin", "lib"):
            (home / part).mkdir(parents=True)
        (home / "bin/nvcc").write_text(
            NVCC.format(version=version, home=home, complaint=complaint, known=known)
        )
        (home / "bin/nvcc").chmod(0o755)
        runtime = f"libcudart.so.{version.partition('.')[0]}"
        make_runtime = ["g++", "-shared", "-x", "c", os.devnull, f"-Wl,-soname,{runtime}", "-o", runtime]
        subprocess.run(make_runtime, cwd=home / "lib", check=True)
        self.homes.append(home)
        return home

    def lose_compilers(self):
        self.homes.clear()
        self.patch.setenv("CXX", "no-such-compiler")

    def files(self):
        return {path: path.stat().st_mtime_ns for path in self.cache.rglob("*")}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)
