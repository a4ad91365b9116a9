"""BatchNorm in three steps: a producer gives moments, `finish` makes coefficients, a consumer applies them.

`source` says where the statistics come from, `value` takes the first two steps, and `consumer` gives the third
its backward. `layer` takes all three in one launch. `portable` is the same in ATen operations.
"""
