"""The cache: a folder for each build, named RECIPE.ARCHITECTURES-CUDA.COMPILERS.

The parts stay apart so that a machine with no compiler, or with fewer GPUs, can still find its build.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fusedbn.extensions.errors import BuildError
from fusedbn.extensions.targets import Target


class Build(NamedTuple):
    recipe: str  # a digest of the sources, the flags and the PyTorch
    target: Target
    compilers: str  # a digest of their identity
    cuda: tuple[int, ...] = ()  # nvcc's major and minor version

    @property
    def folder(self) -> Path:
        codes = [f"sm{number}" for number in self.target.architectures]
        codes += [f"ptx{number}" for number in self.target.ptx]
        codes += [f"cuda{self.cuda[0]}_{self.cuda[1]}"] if self.cuda else []
        return cache_root() / f"{self.recipe}.{'-'.join(codes) or 'cpu'}.{self.compilers}"

    def libraries(self, names: Sequence[str]) -> list[Path]:
        return [self.folder / f"{name}.so" for name in names]

    def has(self, names: Sequence[str]) -> bool:
        return all(map(os.path.isfile, self.libraries(names)))


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fusedbn")
    return Path(os.path.expanduser(os.environ.get("FUSEDBN_CACHE") or default)).absolute()


def builds_of(recipe: str) -> list[Build]:
    """Finished or not."""
    names = []
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(cache_root()))
    builds = []
    for name in names:
        if parts := re.fullmatch(rf"{recipe}\.([\w-]+)\.(\w+)", name):
            machine, ptx = (tuple(map(int, re.findall(rf"{kind}(\d+)", parts[1]))) for kind in ("sm", "ptx"))
            cuda = tuple(map(int, re.findall(r"\d+", parts[1].partition("cuda")[2])))
            builds.append(Build(recipe, Target(machine, ptx=ptx), parts[2], cuda))
    return builds


def is_writable(folder: Path) -> bool:
    """Whether it is, or would be once it is made."""
    nearest = next(filter(os.path.exists, [folder, *folder.parents]))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def unwritable(folder: Path) -> BuildError:
    return BuildError(
        f"the cache holds no build for this PyTorch, these sources and these GPUs, and {folder} cannot be "
        "written to; set FUSEDBN_CACHE to a writable folder"
    )


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock  # slow to import, and only a build needs it

    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.path.isdir(folder) or not is_writable(folder):
        raise unwritable(folder)
    with FileLock(folder / "lock"):  # released by the system however its holder ends
        yield
