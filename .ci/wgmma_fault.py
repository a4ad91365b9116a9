"""Finds, in Hopper's machine code, the fault with which ptxas 12.9 and 13.0 can compile a wgmma in a loop.

The first factor of a wgmma (HGMMA in machine code) lies in four registers. Where a load before the loop
(LDSM) is all that defines it, ptxas may reuse those registers inside the loop, so every later turn multiplies
by something else. So the fault is a factor that a load can reach, and that arithmetic can overwrite between
one turn and the next with no new load.

check_cuda_build.py searches the code of torch's own compiler. `python .ci/wgmma_fault.py CUDA_HOME` compiles
the kernels with one that is known to have the fault. It must show there once take_input()'s guard is removed.
With --all after that, it compiles every depth, and not only the first two.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fusedbn.extensions import build, toolchain
from fusedbn.extensions.catalogue import VARIANTS
from fusedbn.extensions.targets import HOPPER, Target

_SOURCES, _UNIT = Path(build.__file__).parent / "csrc", "fusions/conv1x1/launch.cu"
_GUARD = "Depth > kSliceChannels ? Depth / kSliceChannels : (shape.inputs + 31) >> 5;"
_INSTRUCTION = re.compile(r"\s*/\*(\w+)\*/\s+(@!?U?P\d\s+)?([\w.]+)\s*(.*);")
# They zero a factor before a load that may be skipped, or bring back one that was put aside.
_MOVES = re.compile(r"MOV|IMAD\.MOV|CS2R")


class Instruction(NamedTuple):
    address: str
    conditional: bool
    opcode: str
    operands: str

    def written(self) -> range:
        """The numbers of the registers that it writes."""
        first = re.match(r"(?:!?P\w+, )?R(\d+)\b", self.operands)
        if first is None or self.opcode.startswith(("BRX", "RET", "WARPSYNC")):
            return range(0)
        if shape := re.match(r"HGMMA\.64x(\d+)", self.opcode):
            count = int(shape[1]) // 2
        elif re.search(r"\.128|^LDSM.*\.4$|^HMMA", self.opcode):
            count = 4
        else:
            count = 1 + bool(re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^D[AFM]|2F\.F64|^CS2R$", self.opcode))
        return range(int(first[1]), int(first[1]) + count)

    def first_factor(self) -> range:
        found = re.match(r"R\d+, R(\d+),", self.operands) if self.opcode.startswith("HGMMA") else None
        return range(int(found[1]), int(found[1]) + 4) if found else range(0)

    def ends_path(self) -> bool:
        is_jump = self.opcode in ("BRA", "BRX", "EXIT") or self.opcode.startswith(("RET", "BPT"))
        return is_jump and not self.conditional and not re.match(r"!?U?P\d", self.operands)


class Kernel:
    def __init__(self, listing: str) -> None:
        self.code: list[Instruction] = []
        labels = {}
        for line in listing.splitlines():
            if label := re.fullmatch(r"(\S+):", line):
                labels[label[1]] = len(self.code)
            elif parts := _INSTRUCTION.match(line):
                self.code.append(Instruction(parts[1], bool(parts[2]), parts[3], parts[4]))
        self.predecessors = defaultdict(list)
        for place, instruction in enumerate(self.code):
            targets = re.findall(r"\.L_x_\d+", instruction.operands) if instruction.opcode[:2] == "BR" else []
            for following in [
                *map(labels.__getitem__, targets),
                *[place + 1] * (not instruction.ends_path()),
            ]:
                self.predecessors[following].append(place)
        self.written = [instruction.written() for instruction in self.code]

    def overwrites_loaded_factor(self, product: int, register: int) -> bool:
        """Walks backward from the product along every path, up to a load or to the product's turn before."""
        is_loaded = is_overwritten = False
        seen, pending = set(), [(place, False) for place in self.predecessors[product]]
        while pending:
            place, computed = state = pending.pop()
            if state in seen:
                continue
            seen.add(state)
            instruction, writes = self.code[place], register in self.written[place]
            loads = writes and instruction.opcode.startswith("LDSM")
            is_loaded |= loads and not computed
            is_overwritten |= place == product and computed
            restarts = loads or (writes and _MOVES.match(instruction.opcode))
            if place != product and (instruction.conditional or not restarts):
                pending += [(it, computed or (writes and not restarts)) for it in self.predecessors[place]]
        return is_loaded and is_overwritten


def faults_in(listing: str) -> list[str]:
    """`listing` is what `nvdisasm -c` prints."""
    faults = []
    for name, text in re.findall(r"^\.text\.(\S+):$(.*?)(?=^\.text\.|\Z)", listing, re.MULTILINE | re.DOTALL):
        kernel = Kernel(text)
        for place, instruction in enumerate(kernel.code):
            if any(
                kernel.overwrites_loaded_factor(place, register) for register in instruction.first_factor()
            ):
                faults.append(f"{name} at {instruction.address}: {instruction.opcode} {instruction.operands}")
    return faults


def disassemble(compiled: Path, tools: Path) -> str:
    """The code for Hopper in an object file. `tools` holds cuobjdump and nvdisasm."""
    with tempfile.TemporaryDirectory() as folder:
        extract = [tools / "cuobjdump", "-xelf", "all", compiled.resolve()]
        subprocess.run(extract, cwd=folder, check=True, capture_output=True)
        cubins = Path(folder).glob("*sm_90*.cubin")
        return "".join(subprocess.check_output([tools / "nvdisasm", "-c", it], text=True) for it in cubins)


def check(listing: str) -> None:
    if "HGMMA" not in listing:
        sys.exit(
            "the 1x1 convolution's kernels hold no wgmma: test this CUDA on a GPU, and extend WGMMA_TESTED"
        )
    if faults := faults_in(listing):
        sys.exit("\n".join(["ptxas has overwritten a factor that a loop still needs:", *faults]))
    print(f"{listing.count('HGMMA')} wgmma instructions keep their factors")


def _compile(home: Path, sources: Path, macros: str, made: Path) -> Path:
    flags = [
        "-std=c++20",
        *build._FLAGS["nvcc"],
        *build.architecture_flags(Target((HOPPER,))),
        *macros.split(),
    ]
    subprocess.run([home / "bin/nvcc", *flags, f"-I{sources}", "-c", sources / _UNIT, "-o", made], check=True)
    return made


def main(home: Path) -> None:
    tools = toolchain.find_toolkits()[0].nvcc.parent
    units = [macros for macros in VARIANTS[_UNIT] if "BFloat16" in macros]
    units = units if "--all" in sys.argv else units[:2]  # The fault has shown only where there is one slice.
    with tempfile.TemporaryDirectory() as folder:
        made = [_compile(home, _SOURCES, unit, Path(folder, f"{i}.o")) for i, unit in enumerate(units)]
        check("".join(disassemble(compiled, tools) for compiled in made))
        planted = shutil.copytree(_SOURCES, Path(folder, "csrc"))
        kernel = planted / "fusions/conv1x1/input_gradient.cuh"
        kernel.write_text(kernel.read_text().replace(_GUARD, "Depth / kSliceChannels;"))
        if not faults_in(disassemble(_compile(home, planted, units[0], Path(folder, "planted.o")), tools)):
            sys.exit("the search did not find the planted fault")
    print("the search finds the planted fault")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
