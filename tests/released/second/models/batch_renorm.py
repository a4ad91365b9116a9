"""Batch Renormalization, in one kernel each way."""

from fusedbn import AnyBatchRenorm


class ModelNew(AnyBatchRenorm):
    """The library's layer has the reference's constructor, parameters and buffers."""
