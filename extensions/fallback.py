"""What happens when the kernels cannot be built. An exported file replaces this module: it always raises."""

import threading
import warnings
from collections.abc import Callable

from fusedbn.extensions.toolchain import BuildError

_lock = threading.Lock()
_warned = threading.Event()


def attempt_load(load: Callable[[str], None], name: str, strict: bool) -> bool:
    with _lock:
        try:
            load(name)
        except (BuildError, OSError) as error:
            message = f"fusedbn cannot use its CUDA kernels: {error}"
            if strict:
                raise BuildError(message) from error
            if not _warned.is_set():
                _warned.set()
                warnings.warn(
                    f"{message}\nTaking the portable path, which is right but slow. "
                    "Set FUSEDBN_STRICT=1 to make this an error.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return False
        return True
