"""The same as `fakmodels train`."""

import sys

from fakmodels.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
