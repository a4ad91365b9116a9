"""What runs in one kernel with a BatchNorm. `catalogue` lists the fusions, and `call` runs them."""
