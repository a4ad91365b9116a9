"""When the builder reuses a build, when it makes another, and how processes share the cache."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fusedbn.extensions import build, loader
from fusedbn.extensions.errors import BuildError
from fusedbn.extensions.targets import Target, present_gpus

ROOT = Path(__file__).resolve().parents[2]
BUILD = """
import ctypes
from fusedbn.extensions import build
build.read_sources = lambda: {"core.cpp": "int base() { return 40; }",
                              "top.cpp": 'int base(); extern "C" int answer() { return base() + 2; }'}
build.CORE, build.EXTENSIONS = ["core.cpp"], {"top": ["top.cpp"]}
print(ctypes.CDLL(build.build_extensions(["top"], build.Target(()))[0]).answer())
"""
HOPPER = Target((90,))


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


def library(target=HOPPER, gpus=()):
    return build.build_extensions(["top"], target, gpus)[0]


def test_two_processes_build_once(tmp_path):
    cxx = compiler(tmp_path, f"[ $# = 1 ] || echo >> '{tmp_path}/calls'")  # one argument is a question
    builders = [start(BUILD, FUSEDBN_CACHE=tmp_path / "a cache", CXX=cxx) for _ in range(2)]
    assert [builder.communicate()[0].split()[-1] for builder in builders] == ["42", "42"]
    assert len((tmp_path / "calls").read_text()) == 4  # two files compiled, two libraries linked


def test_the_compiler_of_a_killed_build_spoils_nothing(tmp_path):
    stall = f"echo $$ > '{tmp_path}/pid'; for out; do :; done; exec > $out; touch '{tmp_path}/linking'"
    stall += "; while :; do echo half; sleep 0.01; done"
    cxx = compiler(tmp_path, f'[ "$1" = -shared -a -n "$STALL" ] && {{ {stall}; }}')
    killed = start(BUILD, FUSEDBN_CACHE=tmp_path, CXX=cxx, STALL=1)
    while not (tmp_path / "linking").exists():
        assert killed.poll() is None
        time.sleep(0.05)
    os.killpg(killed.pid, signal.SIGKILL)
    try:
        assert start(BUILD, FUSEDBN_CACHE=tmp_path, CXX=cxx).communicate(timeout=120)[0].split()[-1] == "42"
    finally:
        os.killpg(os.getpgid(int((tmp_path / "pid").read_text())), signal.SIGKILL)  # ninja gave it a group
    assert b"half\n" not in next(tmp_path.glob("*/fusedbn_core.so")).read_bytes()


def test_an_unwritable_cache_says_what_to_set(machine):
    machine.toolkit("13.0.88")
    machine.cache.touch()
    with pytest.raises(BuildError, match="set FUSEDBN_CACHE"):
        library()


CHANGES = {
    "CXX": lambda machine: machine.patch.setenv("CXX", str(compiler(machine.folder, ""))),
    "toolkit": lambda machine: machine.patch.setenv("CUDA_HOME", str(machine.toolkit("13.2.51"))),
    "nvcc's variables": lambda machine: machine.patch.setenv("NVCC_APPEND_FLAGS", "-lineinfo"),
    "the builder's flags": lambda machine: machine.patch.setitem(build._FLAGS, "host", ["-O1", "-fPIC"]),
    "torch": lambda machine: machine.patch.setattr(torch, "__version__", "2.99.0"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_makes_another_build(machine, change):
    machine.toolkit("13.0.88")
    first = library()
    assert build.choose_build(["top"], HOPPER)[1] is None
    CHANGES[change](machine)
    other, compilers = build.choose_build(["top"], HOPPER)
    assert compilers and other.folder != first.parent


def test_an_upgraded_compiler_makes_another_build(machine):
    machine.patch.setenv("CXX", str(compiler(machine.folder, "")))
    first = library(Target(()))
    compiler(machine.folder, "[ $1 = --version ] && echo 'g++ 99' && exit")
    assert library(Target(())) != first


def test_a_moved_cache_loads_with_no_compiler_and_is_not_written_to(machine):
    home = machine.toolkit("13.0.88")
    library(Target((80, 90)))
    machine.lose_compilers()
    shutil.rmtree(home)
    machine.cache = machine.cache.rename(machine.folder / "moved")
    machine.patch.setenv("FUSEDBN_CACHE", str(machine.cache))
    before = machine.files()
    assert ctypes.CDLL(library()).answer() == 42
    assert library().with_name("libcudart.so.13").is_file()
    assert machine.files() == before


def test_a_read_only_cache_serves_other_compilers(machine):
    machine.toolkit("13.0.88")
    first = library()
    CHANGES["toolkit"](machine)
    machine.patch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root may write anywhere
    assert library() == first
    with pytest.raises(BuildError, match=r"holds no build.*cannot be written to"):
        library(Target((80,)))


def test_a_build_for_more_architectures_is_reused(machine):
    machine.toolkit("13.0.88")
    assert library(Target((80, 86, 90), ptx=(90,))) == library(Target((86,)))


def test_older_code_serves_only_where_nothing_can_be_built(machine):
    machine.toolkit("13.0.88")
    older, ptx = library(Target((80,))), library(Target((86,), ptx=(86,)))
    assert build.choose_build(["top"], HOPPER, [90])[1] is not None
    machine.lose_compilers()
    assert library(HOPPER, [90]) == ptx
    assert library(Target((89,)), [89]) == ptx  # the nearer of the two
    assert library(Target((80, 89)), [80, 89]) == older
    with pytest.raises(BuildError, match="install g"):
        library(Target((75,)), [75])


def test_a_failed_build_shows_the_error_and_the_log(machine):
    machine.patch.setattr(build, "read_sources", lambda: {"core.cu": "", "top.cpp": "#error broken"})
    with pytest.raises(BuildError, match=r"(?s)build\.log.*#error broken"):
        library(Target(()))


def test_the_real_extensions_load_with_no_compiler(built, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (found,) = build.build_extensions(["batch_norm"], loader.Backend.target or present_gpus())
    assert found.is_file() and loader.is_built("batch_norm")
