"""Writes the source of a ModelNew, with the backend's fusions.

`tracer` records a model's forward as a graph of the kind that Dynamo makes, with `symbols` for its sizes and
settings. `program` has the backend rewrite that graph, and `printer` spells it. `forward` joins the versions
for both modes and for other sizes, and `model_file` puts the result into the problem's own class. That short
file calls `fusedbn.fused`. `export` makes a long file of it, or of any ModelNew, which needs no fusedbn.
"""
