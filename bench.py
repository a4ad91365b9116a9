"""Checks and times fusedbn against PyTorch. See `python bench.py --help` and docs/benchmarks.md."""

from fusedbn._bench.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
