"""The conformance harness: golden vectors, `lion-suite check`, and a test for anyone's optimizer.

Importing it imports no framework.
"""

from ._check.conforms import Report, assert_conforms
from ._identify import Identification, identify
from ._translate import Translation, translate

__all__ = ["Identification", "Report", "Translation", "assert_conforms", "identify", "translate"]
