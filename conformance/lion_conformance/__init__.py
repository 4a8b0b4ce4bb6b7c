"""The conformance harness: golden vectors, `lion-suite check`, and a test for anyone's optimizer.

Importing it imports no framework.
"""

from ._conforms import Report, assert_conforms

__all__ = ["Report", "assert_conforms"]
