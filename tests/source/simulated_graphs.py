"""CUDA graphs for a CPU: the recorded operations run again on the same memory, and no Python code does."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.backends import HAS_GPU


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.before = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}))
        for tensor in (leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)):
            storage = tensor.untyped_storage()
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.steps.append((operator, *given, tree_map_only(torch.Tensor, lambda t: t.data, result)))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture(run, device):
    with Recorder() as recorder:
        result = run()
    for storage, before in recorder.before.values():  # A true recording changes no memory.
        storage.copy_(before)
    return result, recorder.replay


def use_without_a_gpu(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr("fusedbn._replay.recording.capture", capture)
        monkeypatch.setattr("fusedbn._replay.calls.free_stream", lambda device: 0)
