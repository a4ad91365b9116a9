"""Fast, accurate, fused BatchNorm layers for PyTorch. Importing builds nothing."""

from torch import __version__ as _torch_version

if tuple(map(int, _torch_version.split(".")[:2])) < (2, 10):
    raise ImportError(f"fusedbn needs torch 2.10 or later, and this is {_torch_version}; upgrade torch")

from fusedbn import _released, apex, functional, fused
from fusedbn._adopt_renorm import adopt_renorm
from fusedbn._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from fusedbn._batch_renorm import AnyBatchRenorm, BatchRenorm1d, BatchRenorm2d, BatchRenorm3d, RenormSchedule
from fusedbn._convert import convert, explain, revert
from fusedbn._graph.registration import register_backend as _register_backend
from fusedbn._preview import preview
from fusedbn._sync import SyncBatchNorm

_released.provide_old_modules()
_register_backend()

__version__ = "0.1.0"
__all__ = [
    "AnyBatchRenorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchRenorm1d",
    "BatchRenorm2d",
    "BatchRenorm3d",
    "RenormSchedule",
    "SyncBatchNorm",
    "adopt_renorm",
    "apex",
    "convert",
    "explain",
    "functional",
    "fused",
    "preview",
    "revert",
]
