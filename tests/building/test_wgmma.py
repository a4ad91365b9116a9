"""Which builds get Hopper's wgmma instructions, and CI's search for ptxas's fault with them."""

import runpy
import warnings

import pytest

from fusedbn._build_command import main
from fusedbn.extensions import build
from fusedbn.extensions.targets import Target
from tests.building.test_cache import ROOT

faults_in = runpy.run_path(ROOT / ".ci" / "wgmma_fault.py")["faults_in"]


@pytest.mark.parametrize(
    ("version", "instruction"),
    [("12.4.131", "mma.sync"), ("12.8.93", "wgmma"), ("13.2.86", "wgmma"), ("13.99.1", "mma.sync")],
)
def test_only_a_tested_compiler_gets_them_and_the_others_are_told(version, instruction, machine, capsys):
    home = machine.toolkit(version)
    machine.has(90)
    machine.patch.setattr(build, "EXTENSIONS", {"conv1x1": ["top.cpp"]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build.build_extensions(["conv1x1"], Target((80, 90)))
    told = any("use mma.sync on Hopper" in str(warning.message) for warning in caught)
    assert told == ("-DFUSEDBN_WITHOUT_WGMMA" in (home / "calls").read_text()) == (instruction == "mma.sync")
    assert main(["--info"]) == 0
    assert f"works; 1x1 convolutions use {instruction} on 9.0" in capsys.readouterr().out
    machine.lose_compilers()
    assert main(["--info"]) == 0
    assert f"1x1 convolutions use mma.sync on 8.0, {instruction} on 9.0" in capsys.readouterr().out


LOAD, COMPUTE = "LDSM.16.M88.4 R56, [R3+UR5]", "F2FP.BF16.F32.PACK_AB R{}, R18, R17"
PRODUCT, AGAIN = "HGMMA.64x32x16.F32.BF16 R24, R56, gdesc[UR16], RZ, !UPT", "@P0 BRA `(.L_x_1)"


@pytest.mark.parametrize(
    ("lines", "faults"),
    [
        ([LOAD, ".L_x_1:", PRODUCT, COMPUTE.format(57), AGAIN], 1),  # as ptxas 13.0 has compiled it
        ([LOAD, ".L_x_1:", PRODUCT, "LDS.128 R56, [R2]", AGAIN], 1),
        ([LOAD, ".L_x_1:", PRODUCT, COMPUTE.format(60), AGAIN], 0),
        ([LOAD, ".L_x_1:", PRODUCT, AGAIN, COMPUTE.format(57)], 0),
        ([".L_x_1:", LOAD, f"@P1 {COMPUTE.format(57)}", PRODUCT, AGAIN], 0),  # an activation's derivative
    ],
)
def test_the_search_tells_the_fault_from_right_code(lines, faults):
    code = [
        line if line.endswith(":") else f"  /*{16 * place:04x}*/  {line} ;"
        for place, line in enumerate(lines)
    ]
    assert len(faults_in("\n".join([".text.kernel:", *code, "  /*fff0*/  EXIT ;"]))) == faults
