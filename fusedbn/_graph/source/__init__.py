"""Writes the source of a ModelNew from the backend's patterns.

`tracer` records a model's forward as a graph of the kind that Dynamo makes, with `symbols` for its sizes and
settings. `program` has the backend rewrite that graph, and `printer` spells it. `forward` joins the versions
for both modes and for other sizes, and `model_file` puts the result into the problem's own class.
What is written runs on `fused` and `assumptions`, the only parts that are imported with fusedbn.
"""
