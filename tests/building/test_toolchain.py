"""Which toolkit is chosen, and what is said when none works."""

import pytest

from fusedbn.extensions import build, toolchain
from fusedbn.extensions.errors import BuildError
from fusedbn.extensions.targets import Target

MIXED = "ptxas trial.ptx, line 9; fatal   : Unsupported .version 9.5; current version is 9.0"
GLIBC = (
    'mathcalls.h(206): error: exception specification is incompatible with that of previous function "rsqrt"'
)


def chosen_home():
    return build.choose_build(["top"], Target((90,)))[1].toolkit.home


def test_a_broken_toolkit_gives_way_to_the_next(machine):
    machine.toolkit("13.0.88", MIXED)
    assert machine.toolkit("13.1.80") == chosen_home()


def test_the_nearest_to_torch_comes_first_but_after_cuda_home(machine):
    machine.has(90, driver=(13, 0), torch_cuda="12.8")
    homes = []
    for version in ("13.0.88", "12.4.131", "12.8.93"):
        homes.append(machine.toolkit(version))
        assert chosen_home() == homes[-1]
    machine.patch.setenv("CUDA_HOME", str(homes[0]))
    assert chosen_home() == homes[0]
    machine.patch.setenv("CUDA_HOME", str(machine.folder))  # as in an image with the runtime alone
    assert chosen_home() == homes[-1]


def test_nvcc_is_not_run_through_a_link(machine):
    real, linked = (machine.toolkit("13.0.88") / "bin/nvcc" for _ in range(2))
    linked.unlink()
    linked.symlink_to(real)
    machine.homes.reverse()
    assert [toolkit.nvcc for toolkit in toolchain.find_toolkits()] == [real]


def test_a_toolkit_that_is_later_than_the_driver_is_refused(machine):
    machine.has(90, driver=(12, 4), torch_cuda="12.8")
    machine.patch.setenv("CUDA_HOME", str(machine.toolkit("13.0.88")))
    with pytest.raises(BuildError, match=r"(?s)driver supports only CUDA 12.*cuda-nvcc=12\.8") as error:
        chosen_home()
    assert "pip install" not in str(error.value)


def test_without_a_gpu_a_later_toolkit_than_torchs_must_be_asked_for(machine):
    machine.has(torch_cuda="12.8")
    home = machine.toolkit("13.0.88")
    with pytest.raises(BuildError, match="PyTorch is built for CUDA 12"):
        chosen_home()
    machine.patch.setenv("CUDA_HOME", str(home))
    assert chosen_home() == home


@pytest.mark.parametrize(
    ("version", "complaint", "cure"),
    [
        ("13.0.88", MIXED, "of different versions"),
        ("13.0.88", GLIBC, r"rsqrt.*need CUDA 13\.2"),
        (
            "12.4.131",
            "error: #error -- unsupported GNU version! gcc versions later than 13",
            "older compiler",
        ),
        ("11.8.89", "", "need CUDA 12 or later"),
    ],
)
def test_each_fault_is_named_with_its_cure(machine, version, complaint, cure):
    home = machine.toolkit(version, complaint)
    with pytest.raises(BuildError, match=rf"{home}/bin/nvcc \(CUDA {version}\): .*{cure}"):
        chosen_home()


def test_a_missing_toolkit_says_what_to_install(machine):
    machine.has(torch_cuda="13.2")
    machine.patch.setenv("CUDA_HOME", str(machine.folder))
    with pytest.raises(BuildError, match=r"(?s)CUDA_HOME=.*pip install 'cuda-toolkit\[.*\]==13\.2\.\*'"):
        chosen_home()
