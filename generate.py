"""The same as `fakmodels generate`."""

import sys

from fakmodels.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
