"""The `kernsmith` process."""

import gc
import sys


def main() -> None:
    """Run the command line, and exit with its status."""
    # Collecting among the imports, and again at exit, would be a sixth of a build with no change.
    gc.set_threshold(100_000)
    from kernsmith.cli import parser

    status = parser.main()
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    main()
