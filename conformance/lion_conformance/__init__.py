"""The conformance harness: golden vectors, `lion-suite check`, and a test for anyone's optimizer.

Importing it imports no framework.
"""

from ._harness.check.conforms import Report, assert_conforms
from ._porting.convert import convert
from ._porting.identify import Identification, identify
from ._porting.translate import Translation, translate

__all__ = [
    "Identification",
    "Report",
    "Translation",
    "assert_conforms",
    "convert",
    "identify",
    "translate",
]
