"""Replays a written forward as a CUDA graph.

`calls` decides for each call whether that is safe and pays. `state` watches the model for anything that a
graph would miss, and `recording` is one graph, with its backward.
"""
