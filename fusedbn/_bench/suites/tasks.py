"""The tasks: each pairs reference/NAME.py with models/NAME.py, and gives its sizes and inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusedbn._bench.suites.case import Case, Data, Floor, Shape, Task, is_float
from fusedbn._bench.suites.convolutions import (
    ConvBnAddRelu,
    ConvBnSilu,
    DenseBlock,
    InvertedResidual,
    moderate_mean,
)
from fusedbn._bench.suites.user_files import load_file

Sizes = Mapping[str, Shape]


class GemmScaleBn(Task):
    name = "gemm_scale_bn"
    summary = "bn(gemm(x) * scale); a size is batch x in x out"
    sizes: ClassVar[Sizes] = {
        "default": (1024, 8192, 8192),
        "small": (128, 1024, 512),
        "large": (16384, 4096, 4096),
        "unaligned": (3001, 4099, 5003),
    }
    tiny = (64, 192, 96)
    dimensions = (3,)
    autocast = True
    has_matrix_product = True
    extensions = ("batch_norm", "linear")

    def init_inputs(self, case: Case) -> list[Any]:
        _, in_features, out_features = case.shape
        return [in_features, out_features, (out_features,)]

    def inputs(self, case: Case, data: Data) -> list[Any]:
        x = torch.rand(case.shape[:2], dtype=case.dtype, device=case.device)
        return [x.add_(moderate_mean(case.dtype)) if data is Data.LARGE_MEAN else x]

    def floor(self, case: Case) -> Floor | None:
        """This task is bound by arithmetic: its floor is the same products in float16, on tensor cores."""
        if case.device.type != "cuda":
            return None
        # Tensor cores need aligned rows.
        batch, inner, outer = (-(-length // 8) * 8 for length in case.shape)
        x, weight, dy = (
            torch.randn(shape, dtype=torch.float16, device=case.device)
            for shape in ((batch, inner), (outer, inner), (batch, outer))
        )

        def multiply(inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> object:
            return (x @ weight.T, dy @ weight, dy.T @ x) if grads else x @ weight.T

        return multiply

    def live_elements(self, case: Case) -> int:
        batch, inner, outer = case.shape
        return 3 * batch * inner + 3 * outer * inner + 7 * batch * outer

    def values_per_channel(self, shape: Shape) -> int:
        return shape[0]


class BatchRenorm(Task):
    name = "batch_renorm"
    summary = "Batch Renormalization"
    sizes: ClassVar[Sizes] = {"default": (32, 256, 56, 56), "small": (2, 256, 32, 32)}
    dimensions = (2, 3, 4, 5)
    live_tensors = 8


class BnBackward(Task):
    name = "bn_backward"
    summary = "dx, dweight and dbias from saved statistics"
    sizes: ClassVar[Sizes] = {"default": (32, 256, 56, 56), "large": (64, 16, 256, 256)}
    dimensions = (2, 3, 4, 5)
    differentiable = False
    extensions = ("bn_backward",)

    def init_inputs(self, case: Case) -> list[Any]:
        return []

    def inputs(self, case: Case, data: Data) -> list[Any]:
        x = case.random(data)
        variance, mean = torch.var_mean(x.to(case.parameter_dtype), [0, *range(2, x.dim())], correction=0)
        # A gradient with a mean, and in step with x: otherwise the two sums hardly reach dx.
        grad_out = case.random(Data.VARIED)
        grad_out.add_(x - mean.view(-1, *[1] * (x.dim() - 2)), alpha=0.5)
        return [grad_out, x, torch.randn_like(mean), mean, torch.rsqrt(variance + 1e-5)]

    def floor(self, case: Case) -> Floor | None:
        return lambda inputs, grads: torch.add(inputs[0], inputs[1])


class BatchNorm(Task):
    name = "batch_norm"
    summary = "BatchNorm2d"
    sizes: ClassVar[Sizes] = {"default": (128, 512, 28, 28), "large": (64, 64, 512, 512)}


class BnAddRelu(Task):
    name = "bn_add_relu"
    summary = "relu(bn(x) + residual)"
    sizes: ClassVar[Sizes] = {"default": (128, 1024, 14, 14), "large": (128, 256, 56, 56)}
    dtype = torch.bfloat16
    channels_last = True
    live_tensors = 7

    def inputs(self, case: Case, data: Data) -> list[Any]:
        return [case.random(data), case.random(Data.VARIED if data is Data.LARGE_MEAN else data)]


class BnReluMaxpool(Task):
    name = "bn_relu_maxpool"
    summary = "max_pool2d(relu(bn(x)), 3, 2, 1)"
    sizes: ClassVar[Sizes] = {"default": (256, 64, 112, 112), "small": (32, 64, 112, 112)}
    dtype = torch.bfloat16
    channels_last = True
    extensions = ("batch_norm", "max_pool")

    def floor(self, case: Case) -> Floor | None:
        """Its result is smaller than its input, so a copy would be too slow a floor."""
        return None


class SyncBatchNorm(BnAddRelu):
    name = "sync_batch_norm"
    summary = "relu(bn(x) + residual) across ranks; a size is the pooled batch"
    live_tensors = 9
    distributed = True

    def reference(self, case: Case) -> nn.Module:
        """The result must be that of plain BatchNorm on the pooled batch."""
        return BnAddRelu().reference(case)

    def eager(self, case: Case) -> nn.Module:
        return super().reference(case)


class ProblemFile(Task):
    """Any KernelBench problem: a file with Model, get_inputs and get_init_inputs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name

    def load(self) -> Any:
        return load_file(self.path, "Model", "get_inputs", "get_init_inputs")

    def init_inputs(self, case: Case) -> list[Any]:
        return list(self.load().get_init_inputs())

    def reference(self, case: Case) -> nn.Module:
        return self.load().Model(*self.init_inputs(case))

    def inputs(self, case: Case, data: Data) -> list[Any]:
        with case.device:
            drawn = self.load().get_inputs()
        values = [value.to(case.device) if isinstance(value, Tensor) else value for value in drawn]
        values = [value.detach().to(case.dtype) if is_float(value) else value for value in values]
        if data is Data.LARGE_MEAN and values and is_float(values[0]):
            values[0] = values[0] + moderate_mean(case.dtype)
        return values

    def floor(self, case: Case) -> Floor | None:
        return None

    def live_elements(self, case: Case) -> int:
        """A lower bound, from a run on the meta device; 0 where the problem needs real values."""
        try:
            with torch.device("meta"):
                model, inputs = self.reference(case), self.load().get_inputs()
                tensors = [*inputs, *model.parameters(), *case.run(model, inputs)]
        except (RuntimeError, NotImplementedError, TypeError):
            return 0
        elements = sum(tensor.numel() for tensor in tensors if isinstance(tensor, Tensor))
        return elements * (2 if case.differentiable else 1)


TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        GemmScaleBn(),
        BatchRenorm(),
        BnBackward(),
        BatchNorm(),
        BnAddRelu(),
        SyncBatchNorm(),
        ConvBnAddRelu(),
        ConvBnSilu(),
        InvertedResidual(),
        DenseBlock(),
        BnReluMaxpool(),
    )
}
