"""Write the golden vectors, and remove those that no recipe makes any more."""

import argparse
from pathlib import Path

from lion_conformance import _vectors

from .catalogue import write

parser = argparse.ArgumentParser(prog="python -m conformance.generate", description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=_vectors.FOLDER)
paths = write(parser.parse_args().folder)
print(f"{len(paths)} vectors, {sum(path.stat().st_size for path in paths) / 1e6:.2f} MB")
