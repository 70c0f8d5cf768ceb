"""Builds the sources in `csrc/` into shared libraries, and keeps them in a cache that processes may share."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pla.kernels.errors import MissingCompilerError

FLAGS = (
    "-std=c++20",
    "-O3",
    "-gencode=arch=compute_90a,code=sm_90a",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=-v",
)


@dataclass(frozen=True)
class Library:
    """One source file under `csrc/`, built with some macros."""

    name: str
    source: str
    defines: tuple[str, ...] = ()


def source_dir() -> Path:
    """`csrc/` is inside the package in a wheel, and beside it in a checkout or an editable install."""
    package = Path(__file__).resolve().parents[2]
    for folder in (package / "csrc", package.parent / "csrc"):
        if (folder / "ptx").is_dir():
            return folder
    raise MissingCompilerError(f"the cuda back end needs its sources, but there is no csrc/ in or beside {package}")


def cache_dir() -> Path:
    if chosen := os.environ.get("PLA_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pla"


def find_nvcc() -> str:
    if chosen := os.environ.get("PLA_NVCC"):
        if found := shutil.which(chosen):
            return found
        raise MissingCompilerError(f"the cuda back end needs nvcc, but PLA_NVCC={chosen} is not a program")
    home = os.environ.get("CUDA_HOME")
    for candidate in (*([f"{home}/bin/nvcc"] if home else []), "nvcc", "/usr/local/cuda/bin/nvcc"):
        if found := shutil.which(candidate):
            return found
    raise MissingCompilerError(
        "the cuda back end needs nvcc, which is not in CUDA_HOME, PATH or /usr/local/cuda. Set PLA_NVCC to its path"
    )


def build(library: Library) -> Path:
    """Returns the built library. The compiler's report lies beside it, with the suffix `.log`."""
    nvcc, sources = find_nvcc(), source_dir()
    flags = [*FLAGS, *(f"-D{define}" for define in library.defines)]
    try:
        digest = hashlib.sha256(repr((library.source, flags, _run([nvcc, "--version"]))).encode())
        for path in sorted(sources.rglob("*")):
            if path.suffix in (".cu", ".cuh", ".h"):
                digest.update(path.relative_to(sources).as_posix().encode() + path.read_bytes())
        built = cache_dir().resolve() / f"{library.name}-{digest.hexdigest()[:16]}.so"
        if not built.exists():
            _compile([nvcc, *flags, f"-I{sources}", str(sources / library.source)], built)
    except OSError as error:
        raise MissingCompilerError(
            f"the cuda back end could not build {library.name}: {error}. PLA_CACHE_DIR chooses where it builds"
        ) from error
    return built


def _compile(command: list[str], built: Path) -> None:
    """The lock saves other processes the work; the rename keeps them from seeing half a file."""
    built.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if built.exists():
            return
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            partial = Path(folder, built.name)
            built.with_suffix(".log").write_text(_run([*command, "-o", str(partial)]))
            partial.replace(built)


def _run(command: list[str]) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode:
        raise MissingCompilerError(f"the cuda back end could not be built: {' '.join(command)}\n{result.stdout}")
    return result.stdout
