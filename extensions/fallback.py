"""What happens when the kernels cannot be built. An exported file replaces this module: it always raises."""

import re
import threading
import warnings
from collections.abc import Callable

from fusedbn.extensions.errors import BuildError

_lock = threading.Lock()
_warned: set[str] = set()


def _explained(error: Exception) -> str:
    if not isinstance(error, OSError) or error.__cause__ is None:
        return str(error)
    cause = str(error.__cause__)  # PyTorch's own message names only the file
    if re.search(r"(GLIBCXX|CXXABI)_\S+ not found", cause):
        cause += (
            ". The compiler is later than the C++ library that this process has loaded: set CXX to an older "
            "g++, or LD_PRELOAD to the compiler's libstdc++.so.6"
        )
    return cause


def attempt_load(load: Callable[[], object], strict: bool) -> bool:
    with _lock:
        try:
            load()
        except (BuildError, OSError) as error:
            message = f"fusedbn cannot use its CUDA kernels: {_explained(error)}"
            if strict:
                raise BuildError(message) from error
            if message not in _warned:
                _warned.add(message)
                warnings.warn(
                    f"{message}\nTaking the portable path, which is right but slow. "
                    "Set FUSEDBN_STRICT=1 to make this an error.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return False
        return True
