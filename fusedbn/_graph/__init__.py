"""The torch.compile backend: fusions across operators, matched on Dynamo's graph.

`rewrite` starts a `site.Site` at each BatchNorm, grows it with the `patterns`, and replaces its nodes by one
`call`. `effects` says whether the nodes may move together, `trial` whether the call gives what they gave, and
`worth` whether Inductor would do better. Only `registration` is imported with fusedbn: the rest needs Dynamo.
"""
