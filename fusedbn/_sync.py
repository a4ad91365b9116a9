from torch import nn

from fusedbn._batch_norm import _FusedBatchNorm


class SyncBatchNorm(_FusedBatchNorm, nn.SyncBatchNorm):
    """Placeholder until the real one lands (one rank only)."""
