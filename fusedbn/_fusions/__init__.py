"""What runs in one kernel with a BatchNorm. `catalogue` lists the fusions, a file each, and `call` runs them."""
