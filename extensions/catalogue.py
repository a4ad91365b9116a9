"""What each extension is compiled from. The paths are under csrc/."""

from fusedbn.extensions.sources import read_sources

# The library that every extension links to: the layer's kernel, its planner, and the way from tensors to it.
CORE = ["kernels/launch.cu", "kernels/device.cu", "ops/core.cpp", "plan.cpp", "tuning.cpp"]

EXTENSIONS = {
    "batch_norm": ["ops/autograd.cpp", "ops/layer.cpp", "ops/steps.cpp"],
    "bn_backward": ["ops/bn_backward.cpp"],
    "linear": [
        "ops/linear.cpp",
        "gemm/balance.cu",
        "gemm/guard.cu",
        "gemm/hopper.cu",
        "gemm/redo.cu",
        "gemm/split.cu",
    ],
    "inspection": ["ops/inspection.cpp"],
}
# Each folder in fusions/ is an extension of its name.
_UNITS = [path for path in read_sources() if path.startswith("fusions/") and path.endswith((".cpp", ".cu"))]
FUSIONS = sorted({path.split("/")[1] for path in _UNITS})
EXTENSIONS |= {name: [path for path in _UNITS if path.split("/")[1] == name] for name in FUSIONS}

# The emulator cannot run these.
NEEDS_NVCC = ["linear"]

_SCALARS = [f"-DFUSEDBN_SCALAR={scalar}" for scalar in ("Half", "BFloat16", "float", "double")]

# Files that are compiled once for each set of macros, so that the build runs in parallel.
VARIANTS = {path: _SCALARS for path in _UNITS if path.endswith("/launch.cu")}
VARIANTS |= {
    "kernels/launch.cu": [
        f"{scalar} -DFUSEDBN_DIRECTION={direction}"
        for scalar in _SCALARS
        for direction in ("Backward", "Forward")
    ],
    "fusions/conv1d/launch.cu": _SCALARS[:3],
    "fusions/depthwise/launch.cu": [
        f"{scalar} -DFUSEDBN_WINDOW={window}"
        for scalar in _SCALARS[:3]
        for window in (3, 5, 7)  # kWindows in its tiling.h
    ],
    "fusions/cat/launch.cu": _SCALARS[:2],
    "fusions/stem/launch.cu": _SCALARS[:2],
    "fusions/stored1x1/launch.cu": [
        f"{scalar} -DFUSEDBN_SLICES={slices}"
        for scalar in _SCALARS[:2]
        for slices in (1, 2, 3, 4, 6, 8)  # kSlices in its tiling.h
    ],
    "fusions/conv1x1/launch.cu": [
        f"{scalar} -DFUSEDBN_DEPTH={depth}"
        for scalar in _SCALARS[:2]
        for depth in (32, 64, 96, 128, 192, 256)  # kDepths in its tiling.h
    ],
}
