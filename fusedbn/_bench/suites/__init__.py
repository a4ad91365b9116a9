"""What can be measured: the tasks, grids and networks, and their cases."""
