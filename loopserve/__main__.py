"""Runs the command line as `python -m loopserve`."""

from loopserve.cli import main

if __name__ == "__main__":
    main()
