"""The torch.compile backend. It knows graphs, memory and layout, and is given the fusions as a list.

`rewrite` starts a `site.Site` at each of the `norms`, lets the fusions grow it, and replaces its nodes by one
call. `effects` says whether the nodes may move together, and `trial` whether the call gives what they gave.
"""
