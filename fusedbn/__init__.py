"""Fast, accurate, fused BatchNorm layers for PyTorch. Importing builds nothing."""

from fusedbn import apex, functional
from fusedbn._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from fusedbn._batch_renorm import BatchRenorm1d, BatchRenorm2d, BatchRenorm3d, RenormSchedule
from fusedbn._convert import convert, explain, revert
from fusedbn._sync import SyncBatchNorm

__version__ = "0.1.0"
__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchRenorm1d",
    "BatchRenorm2d",
    "BatchRenorm3d",
    "RenormSchedule",
    "SyncBatchNorm",
    "apex",
    "convert",
    "explain",
    "functional",
    "revert",
]
