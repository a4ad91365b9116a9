"""The fusions. Each is a module with any of the hooks of `_graph.rewrite.Fusions`, and of these three:

- `produce(convolution, operands, source)` computes the convolution before a norm in its own way, or leaves
  that to the norm's kernels. It gives the norm's operands and source, or None where it does not serve.
- `load(held, convolution, operands, source)` is the same for an input that an earlier norm has deferred.
- `CONSUMERS` maps a keyword of the fused call to `function(operands, source, **keywords)`, which runs the
  norm and what follows it. The keywords that may be given together are that function's parameters.
"""

import importlib

# In the order in which the data meets them. Where two could serve, the earlier one does.
_NAMES = [
    "frozen",
    "pool_first",
    "conv1x1",
    "depthwise",
    "stem",
    "product",
    "affine",
    "residual",
    "activation",
    "max_pool",
    "average_pool",
    "plane_mean",
    "gate",
    "cat",
    "widening",
    "stored1x1",
    "pre_activation",
    "second_norm",
    "deferred",
    "inductor",
    "learned_scale",
    "upsampling",
    "sliding_max",
    "parts",
    "dense_gradient",
    "shortcut",
    "two_gradients",  # the last to match, since it needs a result's users as the others leave them
    "casts",
]
FUSIONS = [importlib.import_module(f"fusedbn._fusions.{name}") for name in _NAMES]
PRODUCERS = [fusion.produce for fusion in FUSIONS if hasattr(fusion, "produce")]
LOADERS = [fusion.load for fusion in FUSIONS if hasattr(fusion, "load")]
CONSUMERS = {name: run for fusion in FUSIONS for name, run in getattr(fusion, "CONSUMERS", {}).items()}
