"""The operators. Each has one file, with its checks, its dispatch, its fake kernel and its portable form.

A fake kernel gives torch.compile the shapes and types of a result. A portable form computes the result in
ATen operations, PyTorch's own, wherever the CUDA kernels cannot serve.
"""
