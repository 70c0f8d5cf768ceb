"""What the plug-ins of the serving engines share. An engine loads every installed plug-in, so this imports no torch."""

import logging
from importlib import import_module


def engine_logger(package: str) -> logging.Logger:
    """Beneath the engine's own logger, so that it has the engine's handlers and level."""
    return logging.getLogger(f"{package}.pla")


def is_known_release(package: str, release: str) -> bool:
    """The seams are private to the engine, so only the release that they were read from will do, in any local build."""
    found = str(getattr(import_module(package), "__version__", "a release without a version"))
    if found.partition("+")[0] == release:
        return True
    engine_logger(package).warning(
        "PLA_%s=1 has no effect: PLA knows %s %s, and found %s. The engine keeps its own kernels.",
        package.upper(), package, release, found,
    )  # fmt: skip
    return False
