"""BatchNorm's backward in one kernel, with compensated sums."""

from torch import Tensor, nn

from fusedbn.functional import batch_norm_backward


class ModelNew(nn.Module):
    def forward(
        self, grad_out: Tensor, x: Tensor, weight: Tensor, mean: Tensor, invstd: Tensor
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return batch_norm_backward(
            grad_out, x, weight, None, None, mean, invstd, True, 0.0, (True, True, True)
        )
