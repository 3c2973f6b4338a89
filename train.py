"""The entry point. The installed `fewdistill` command is the same function."""

import sys

from fewdistill.cli import main

if __name__ == "__main__":
    sys.exit(main())
