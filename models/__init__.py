"""One `ModelNew` per task, each a drop-in for the `Model` of the same name in `reference`."""
