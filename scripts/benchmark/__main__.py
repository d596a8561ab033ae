import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(
        Path(__file__).resolve().parents[1]
    )  # in place of this directory, whose modules are not top-level
    from benchmark.cli import main

    sys.exit(main(sys.argv[1:]))
