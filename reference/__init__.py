"""One plain PyTorch `Model` per task, each a KernelBench problem."""
