"""The CUDA extensions: their sources, builder and loader, and the portable path. Private."""
