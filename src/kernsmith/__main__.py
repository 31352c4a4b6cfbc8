"""The `kernsmith` process."""

import gc
import sys


def main() -> None:
    # Collecting among the imports, and again at exit, would be a sixth of a build with no change.
    gc.set_threshold(100_000)
    from kernsmith import cli

    status = cli.main()
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    main()
