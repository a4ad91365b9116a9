"""Which GPU architectures to build for. Each is a compute capability as one number: 86 for 8.6."""

import os
import re
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from fusedbn.extensions.errors import BuildError

OLDEST = 75
HOPPER = 90
# The first and the last CUDA whose code for Hopper's wgmma instructions has passed tests/conv on a GPU. ptxas
# has miscompiled them silently, so any other version gets the slower mma.sync.
WGMMA_TESTED = (12, 8), (13, 5)
# What PyTorch's own builds take these names for.
_FAMILIES = {
    "Turing": "7.5",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}


class Target(NamedTuple):
    """What to build for. With no architectures, the C++ compiler builds the kernels with `flags`."""

    architectures: tuple[int, ...]
    flags: tuple[str, ...] = ()  # for every compiler
    nvcc_flags: tuple[str, ...] = ()
    ptx: tuple[int, ...] = ()  # architectures whose PTX is kept too, for the driver of a later GPU to compile

    def code_for(self, gpu: int) -> int | None:
        """The architecture whose code the driver would run on this GPU."""
        machine_code = [number for number in self.architectures if number // 10 == gpu // 10]
        runnable = [number for number in machine_code if number <= gpu]
        return max(runnable or [number for number in self.ptx if number <= gpu], default=None)

    def includes(self, other: "Target") -> bool:
        return set(other.architectures) <= set(self.architectures) and set(other.ptx) <= set(self.ptx)

    def without_ptx_on(self, gpus: Sequence[int]) -> "Target":
        """The same, unless one of these GPUs would need its PTX. Then each GPU gets machine code."""
        native = self._replace(ptx=())
        if all(map(native.code_for, gpus)):
            return self
        return native._replace(architectures=tuple(sorted({native.code_for(gpu) or gpu for gpu in gpus})))

    def nearest_among(self, known: Collection[int], ptx_runs: bool) -> "Target":
        """Where a compiler does not know an architecture, the latest that it knows whose code runs there."""
        usable = Target(tuple(known), ptx=tuple(number for number in known if ptx_runs and number >= 80))
        codes = {number: usable.code_for(number) or number for number in self.architectures}
        ptx = {code for number, code in codes.items() if number in self.ptx or code // 10 != number // 10}
        return self._replace(architectures=tuple(sorted({*codes.values()})), ptx=tuple(sorted(ptx)))


def matrix_instructions(architecture: int, cuda: tuple[int, ...]) -> str | None:
    """Those that this CUDA version gives the 1x1 convolution's kernels, if the architecture runs them."""
    if architecture == HOPPER and WGMMA_TESTED[0] <= cuda[:2] <= WGMMA_TESTED[1]:
        return "wgmma"
    return "mma.sync" if architecture >= 80 else None


def dotted(architecture: int) -> str:
    return f"{architecture // 10}.{architecture % 10}"


def listed_target() -> tuple[Target, list[str]]:
    """What TORCH_CUDA_ARCH_LIST asks for, less what is too old, and its entries that are not understood."""
    words = re.findall(r"[^\s;,]+", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    architectures, ptx, unknown = set(), set(), []
    for word in words:
        if word in ("native", "Kepler", "Maxwell", "Pascal", "Volta"):
            continue
        for entry in _FAMILIES.get(word, word).split():
            parts = re.fullmatch(r"(\d{1,2})\.(\d)[af]?(\+PTX)?", entry)
            if parts is None:
                unknown.append(entry)
            elif (number := int(parts[1] + parts[2])) >= OLDEST:
                architectures.add(number)
                if parts[3] and number >= 80:  # later GPUs are given kernels that 7.5's code lacks
                    ptx.add(number)
    return Target(tuple(sorted(architectures)), ptx=tuple(sorted(ptx))), unknown


def check_platform() -> None:
    if sys.platform != "linux":
        raise BuildError(f"they are built on Linux only, and this is {sys.platform}")
    if torch.version.hip:
        raise BuildError("they need an NVIDIA GPU, and this PyTorch is built for ROCm")


def capability_of(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def check_gpu(device: int) -> None:
    check_platform()
    if device >= torch.cuda.device_count():  # a fake tensor's
        raise BuildError(f"there is no GPU cuda:{device}")
    if (capability := capability_of(device)) < OLDEST:
        raise BuildError(
            f"cuda:{device} has compute capability {dotted(capability)}, and they need {dotted(OLDEST)} "
            "or later. Other GPUs are not affected"
        )


def usable_gpus() -> list[int]:
    """The capabilities of the GPUs that the kernels can run on."""
    check_platform()
    capabilities = map(capability_of, range(torch.cuda.device_count()))
    return sorted({capability for capability in capabilities if capability >= OLDEST})


def present_gpus() -> Target:
    """For each GPU, the entry of TORCH_CUDA_ARCH_LIST that runs on it, or else its own architecture.

    Container images list many architectures, and a first call should not wait for those that are absent.
    """
    listed, _ = listed_target()
    codes = {gpu: listed.code_for(gpu) or gpu for gpu in usable_gpus()}
    if not codes:
        raise BuildError(f"there is no GPU of compute capability {dotted(OLDEST)} or later")
    ptx = {code for gpu, code in codes.items() if code // 10 != gpu // 10}
    return Target(tuple(sorted(set(codes.values()))), ptx=tuple(sorted(ptx)))
