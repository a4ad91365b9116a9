"""Pairs (x, weight) that a split into float16 parts could get wrong."""

import torch


def _decades(count, span, like):
    return 10 ** ((torch.rand(count, device=like.device) - 0.5) * span)


def _feature_units(span):
    def make(x, weight):
        units = _decades(x.shape[1], span, x)
        return x * units, weight / units

    return make


def _zero_rows(x, weight):
    x[::3], weight[1::5] = 0, 0
    return x, weight


def _ignored_outlier(x, weight):
    """One output depends only on values that are tiny beside their row's largest."""
    x[5, 7], weight[3, 7] = 1e12, 0
    return x, weight


def _non_finite(x, weight):
    x[1, 2], x[4, -1], weight[3, 9], weight[6, 2] = torch.inf, torch.nan, -torch.inf, 0
    return x, weight


def _one_hot(x, weight):
    return (x == x.amax(1, keepdim=True)).float(), weight


KINDS = {
    "default": lambda x, weight: (x, weight),
    "normal": lambda x, weight: (torch.randn_like(x), torch.randn_like(weight)),
    "all positive": lambda x, weight: (x, weight.abs()),
    "heavy tails": lambda x, weight: (x * (2 * torch.randn_like(x)).exp(), weight),
    "row sizes": lambda x, weight: (
        x * _decades(len(x), 12, x)[:, None],
        weight * _decades(len(weight), 12, x)[:, None],
    ),
    "units 1e3": _feature_units(3),
    "units 1e4": _feature_units(4),
    "units 1e6": _feature_units(6),
    "units 1e18": _feature_units(18),
    "ignored outlier": _ignored_outlier,
    "zero rows": _zero_rows,
    "one-hot": _one_hot,
    "subnormal x": lambda x, weight: (x * 1e-40, weight * 1e33),
    "subnormal weight": lambda x, weight: (x * 1e32, weight * 1e-37),
    "subnormal product": lambda x, weight: (x * 1e-20, weight * 1e-20),
    "Inf and NaN": _non_finite,
}


def _sparse_units(x, weight):
    return KINDS["units 1e18"](x * (torch.rand_like(x) < 0.1), weight)


def _units_that_underflow(x, weight):
    """Balancing takes the one value of a row out of float32's range, though its product is well within."""
    x, weight = KINDS["units 1e18"](x, weight)
    largest = x[0].argmax()
    x[7] = 0
    x[7, largest], weight[9, largest] = 1e-38, 1e25
    return x, weight


def _units_and_non_finite(x, weight):
    x, weight = KINDS["units 1e6"](x, weight)
    _non_finite(x[10:], weight[10:])
    return x, weight


def _two_sets_of_units(x, weight):
    """Half the rows have their large features where the others have their small ones."""
    units = _decades(x.shape[1], 12, x)
    x[::2], x[1::2] = x[::2] * units, x[1::2] / units
    weight[::2], weight[1::2] = weight[::2] / units, weight[1::2] * units
    return x, weight


def _inf_in_every_row(x, weight):
    x[torch.arange(len(x)), torch.randint(x.shape[1], (len(x),))] = torch.inf
    return x, weight


# They mislead the balancing of features, which looks at a few rows.
MISLEADING = {
    "sparse units": _sparse_units,
    "units that underflow": _units_that_underflow,
    "two sets of units": _two_sets_of_units,
    "units with Inf and NaN": _units_and_non_finite,
    "Inf in every row": _inf_in_every_row,
}


def operands(kind, batch, in_features, out_features, device="cuda"):
    torch.manual_seed(0)
    x = torch.rand(batch, in_features, device=device)
    weight = (2 * torch.rand(out_features, in_features, device=device) - 1) / in_features**0.5
    return (KINDS | MISLEADING)[kind](x, weight)
