"""The benchmark behind `python bench.py`. Private: its interface is the command line."""
