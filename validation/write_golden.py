"""Rewrites the golden tensors from the token recurrence."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from validation.harness.golden_store import GoldenError, GoldenStore
from validation.registry import OPERATORS


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation.write_golden", description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="default: the folder that the harness reads")
    store = GoldenStore(parser.parse_args(argv).directory)
    try:
        sizes = store.write(OPERATORS)
    except (GoldenError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {len(sizes)} files, {sum(sizes.values()) / 1e6:.2f} MB, to {store.directory}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
