"""Chooses, prepares and runs the jobs, in processes of their own where needed."""
