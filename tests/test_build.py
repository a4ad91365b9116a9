"""The builder and the loader, on a one-file stand-in for the sources."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fusedbn.extensions import build, loader, toolchain

ROOT = Path(__file__).resolve().parent.parent
BUILD = """
import ctypes
from fusedbn.extensions import build
build.read_sources = lambda: {"core.cpp": "int base() { return 40; }",
                              "top.cpp": 'int base(); extern "C" int answer() { return base() + 2; }'}
build.CORE, build.EXTENSIONS = ["core.cpp"], {"top": ["top.cpp"]}
print(ctypes.CDLL(build.build_extensions(["top"], build.Target(()))[0]).answer())
"""


def start(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def compiler(folder, before):
    path = folder / "cxx"
    path.write_text(f'#!/bin/sh\n{before}\nexec g++ "$@"\n')
    path.chmod(0o755)
    return path


def test_two_processes_build_once(tmp_path):
    cxx = compiler(tmp_path, f"echo >> '{tmp_path}/calls'")
    builders = [start(BUILD, FUSEDBN_CACHE=tmp_path / "a cache", CXX=cxx) for _ in range(2)]
    assert [builder.communicate()[0].split()[-1] for builder in builders] == ["42", "42"]
    assert len((tmp_path / "calls").read_text()) == 4  # two files compiled, two libraries linked


def test_a_build_killed_while_linking_is_finished_by_the_next(tmp_path):
    stall = f"echo half > fusedbn_core.so.part; touch '{tmp_path}/linking'; sleep 600"
    cxx = compiler(
        tmp_path, f'[ "$1" = -shared -a -n "$STALL" ] && {{ echo $$ > \'{tmp_path}/pid\'; {stall}; }}'
    )
    killed = start(BUILD, FUSEDBN_CACHE=tmp_path, CXX=cxx, STALL=1)
    while not (tmp_path / "linking").exists():
        assert killed.poll() is None
        time.sleep(0.05)
    os.killpg(killed.pid, signal.SIGKILL)
    os.killpg(os.getpgid(int((tmp_path / "pid").read_text())), signal.SIGKILL)  # ninja gives it its own group
    assert start(BUILD, FUSEDBN_CACHE=tmp_path, CXX=cxx).communicate(timeout=120)[0].split()[-1] == "42"


def test_an_unwritable_cache_says_what_to_set(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEDBN_CACHE", str(tmp_path / "file"))
    with pytest.raises(toolchain.BuildError, match="set FUSEDBN_CACHE"):
        build.build_extensions(["batch_norm"], build.Target(()))


def test_a_missing_toolkit_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(toolchain.BuildError, match=r"CUDA_HOME=.*pip install"):
        toolchain.find_cuda()


FALL_BACK = """
import os, warnings, torch, fusedbn
from fusedbn.extensions import build, loader
assert not os.listdir(os.environ["FUSEDBN_CACHE"]), "importing built something"
loader.Backend.on_cpu, loader.Backend.target = True, build.Target(())
x = torch.randn(8, 3)
try:
    fusedbn.BatchNorm1d(3)(x)
except RuntimeError as error:
    print("strict:", error)
del os.environ["FUSEDBN_STRICT"]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        torch.testing.assert_close(fusedbn.BatchNorm1d(3)(x), torch.nn.BatchNorm1d(3)(x))
        fusedbn.BatchRenorm1d(3)(x)
print("warnings:", sum("install g++" in str(warning.message) for warning in caught))
"""


def test_without_a_compiler_strict_raises_and_otherwise_one_warning(tmp_path):
    output = start(FALL_BACK, FUSEDBN_CACHE=tmp_path, CXX="no-such-compiler").communicate()[0]
    assert "strict: fusedbn cannot use its CUDA kernels: no C++ compiler" in output
    assert "warnings: 1" in output


def test_a_built_extension_needs_no_compiler(built, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (library,) = build.build_extensions(["batch_norm"], loader.Backend.target or build.present_gpus())
    assert library.is_file() and loader.is_built("batch_norm")
