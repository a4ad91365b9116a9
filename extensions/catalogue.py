"""What each extension is compiled from. The paths are under csrc/."""

# The library that every extension links to: the layer's kernel, its planner, and the way from tensors to it.
CORE = ["kernels/launch.cu", "kernels/device.cu", "ops/core.cpp", "plan.cpp", "tuning.cpp"]

EXTENSIONS = {
    "batch_norm": ["ops/autograd.cpp", "ops/layer.cpp"],
    "bn_backward": ["ops/bn_backward.cpp"],
    "sync_batch_norm": ["ops/sync_batch_norm.cpp"],
    "linear": [
        "ops/linear.cpp",
        "gemm/balance.cu",
        "gemm/guard.cu",
        "gemm/hopper.cu",
        "gemm/redo.cu",
        "gemm/split.cu",
    ],
    "pointwise": ["ops/pointwise.cpp", "pointwise/tiling.cpp", "pointwise/launch.cu"],
    "planes": ["ops/planes.cpp", "planes/launch.cu"],
    "replay": ["ops/replay.cpp"],
    "inspection": ["ops/inspection.cpp"],
}

# The emulator cannot run these.
NEEDS_NVCC = ["linear"]

_SCALARS = ("Half", "BFloat16", "float", "double")

# Files that are compiled once for each set of macros, so that the build runs in parallel.
VARIANTS = {
    "kernels/launch.cu": [
        f"-DFUSEDBN_SCALAR={scalar} -DFUSEDBN_DIRECTION={direction}"
        for scalar in _SCALARS
        for direction in ("Backward", "Forward")
    ],
    "planes/launch.cu": [f"-DFUSEDBN_SCALAR={scalar}" for scalar in _SCALARS],
    "pointwise/launch.cu": [
        f"-DFUSEDBN_SCALAR={scalar} -DFUSEDBN_DEPTH={depth}"
        for scalar in ("Half", "BFloat16")
        for depth in (32, 64, 96, 128, 192, 256)  # kDepths in pointwise/tiling.h
    ],
}
