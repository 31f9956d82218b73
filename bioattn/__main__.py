"""`python -m bioattn`, the same command as `bioattn`."""

from bioattn.cli.parser import main

if __name__ == "__main__":
    main()
