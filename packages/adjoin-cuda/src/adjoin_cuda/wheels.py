"""Finding NVIDIA's libraries in the installed wheels."""

import contextlib
import ctypes
from collections.abc import Iterator


@contextlib.contextmanager
def needed(name: str) -> Iterator[None]:
    """Turns a failure to load `name` into advice."""
    try:
        yield
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"the cuda device needs {name}, which did not load; install adjoin-cuda[cu12], or "
            f"adjoin-cuda[cu13] for CUDA 13 ({type(error).__name__}: {error})"
        ) from error


def load(name: str) -> ctypes.CDLL:
    """A shared library, such as "cublasLt". Libraries that ask for it by name then find it too."""
    with needed(name):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
