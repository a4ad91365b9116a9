"""The CUDA extensions: their sources, and what finds a compiler, builds and loads them. Private."""
