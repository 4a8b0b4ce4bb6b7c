"""Write the golden vectors and their checksums, and remove those that no recipe makes."""

import argparse
from pathlib import Path

from lion_conformance._harness import vectors
from lion_conformance._harness.vectors import checksums

from .catalogue import write

parser = argparse.ArgumentParser(prog="python -m conformance.generate", description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=vectors.FOLDER)
folder = parser.parse_args().folder
paths = write(folder)
checksums.write(folder, paths)
print(f"{len(paths)} vectors, {sum(path.stat().st_size for path in paths) / 1e6:.2f} MB")
