"""`python -m bioattn.sweep`, the same command as `bioattn sweep`."""

import sys

from bioattn.cli.parser import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
