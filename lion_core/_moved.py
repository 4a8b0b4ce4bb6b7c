"""Modules that released pickles name, and that have moved since."""

import sys

from ._porting import snapshot
from ._util import checks, lazy

sys.modules["lion_core._settings"] = checks
sys.modules["lion_core._lazy"] = lazy
sys.modules["lion_core._snapshot"] = snapshot
sys.modules["lion_core._snapshot.contents"] = snapshot.contents
sys.modules["lion_core._snapshot.file"] = snapshot.file
