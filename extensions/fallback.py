"""What happens when the kernels cannot be built. An exported file replaces this module: it always raises."""

import threading
import warnings
from collections.abc import Callable

from fusedbn.extensions.errors import BuildError

_lock = threading.Lock()
_warned: set[str] = set()


def attempt_load(load: Callable[[], object], strict: bool) -> bool:
    with _lock:
        try:
            load()
        except (BuildError, OSError) as error:
            message = f"fusedbn cannot use its CUDA kernels: {error}"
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
