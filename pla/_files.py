"""Writing a file without ever leaving half of one."""

import os
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    path = path.resolve()
    aside = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        aside.write_bytes(content)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)
