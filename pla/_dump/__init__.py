"""`PLA_DUMP`: calls saved for replay."""

from pla._dump.compact import compact_pools
from pla._dump.file import FORMAT_VERSION, Dump, read_dump, write_dump

__all__ = ["FORMAT_VERSION", "Dump", "compact_pools", "read_dump", "write_dump"]
