"""Asks pip what `fusedbn[nvcc]` would install beside several builds of torch, each faked by its metadata.

It must leave torch and its CUDA alone, and take every part of the compiler from one release.
"""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

# Each torch, and the cuda-toolkit that it pins.
TORCHES = {"2.11.0": "13.0.2", "2.12.0+cu132": "13.2.1", "2.11.0+cu128": "12.8.1", "2.10.0+cu128": None}


def planned_beside(torch: str, toolkit: str | None, wheel: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder)
        record = next(Path(folder).glob("lib/*/site-packages")) / f"torch-{torch}.dist-info"
        record.mkdir()
        pin = f"Requires-Dist: cuda-toolkit[cudart]=={toolkit}\n" if toolkit else ""
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {torch}\n{pin}")
        pip = [sys.executable, "-m", "pip", "--python", f"{folder}/bin/python", "install", "-qq"]
        if toolkit:
            subprocess.run([*pip, "--no-deps", f"cuda-toolkit=={toolkit}"], check=True)
        report = Path(folder, "report.json")
        subprocess.run([*pip, "--dry-run", "--report", str(report), f"{wheel}[nvcc]"], check=True)
        packages = [entry["metadata"] for entry in json.loads(report.read_text())["install"]]
    return {package["name"].replace("_", "-"): package["version"] for package in packages}


def main() -> None:
    for torch, toolkit in TORCHES.items():
        planned = planned_beside(torch, toolkit, sys.argv[1])
        if "torch" in planned or (toolkit and "cuda-toolkit" in planned):
            sys.exit(f"torch {torch} or its CUDA would be replaced: {planned}")
        parts = {planned.get(name, "none") for name in ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm")}
        if toolkit and toolkit.startswith("13.") and {part[:4] for part in parts} != {toolkit[:4]}:
            sys.exit(f"beside torch {torch}, the compiler would not be CUDA {toolkit}'s: {planned}")
        print(f"torch {torch} is kept; nvcc: {', '.join(parts)}")


if __name__ == "__main__":
    main()
