"""Calls a built library's C launcher on the current stream."""

import ctypes

import torch

from pla.kernels.cuda.build import Library, build
from pla.kernels.errors import MissingCompilerError


class Launcher:
    """Builds and loads its library when first needed."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._loaded: ctypes.CDLL | None = None
        self._failure: str | None = None

    def load(self) -> ctypes.CDLL:
        # A failure is remembered, or every call that falls back would run the compiler again.
        if self._loaded is None and self._failure is None:
            try:
                self._loaded = self._open()
            except MissingCompilerError as error:
                self._failure = str(error)
        if self._loaded is None:
            raise MissingCompilerError(self._failure)
        return self._loaded

    def __call__(self, arguments: bytes, device: int) -> None:
        if torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                self(arguments, device)
        elif error := self.load().pla_launch(arguments, torch._C._cuda_getCurrentRawStream(device)):
            raise RuntimeError(f"{self.library.name} could not be launched: {error.decode()}")

    def _open(self) -> ctypes.CDLL:
        path = build(self.library)
        try:
            loaded = ctypes.CDLL(str(path))
        except OSError as error:
            raise MissingCompilerError(
                f"the cuda back end could not load {path}; delete it to rebuild: {error}"
            ) from error
        loaded.pla_launch.argtypes = (ctypes.c_char_p, ctypes.c_void_p)
        loaded.pla_launch.restype = ctypes.c_char_p
        return loaded
