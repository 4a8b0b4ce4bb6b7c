"""The conformance harness: golden vectors, `lion-suite check`, and a test for anyone's optimizer.

Importing it imports no framework.
"""

import typing as _typing

from lion_core._util.doors import doors as _doors

from ._harness.check.conforms import Report, assert_conforms

if _typing.TYPE_CHECKING:
    from lion_porting.convert import convert
    from lion_porting.identify import Identification, identify
    from lion_porting.translate import Translation, translate
else:
    __getattr__, __dir__ = _doors(
        __name__,
        {
            "convert": "lion_porting.convert",
            **dict.fromkeys(["Identification", "identify"], "lion_porting.identify"),
            **dict.fromkeys(["Translation", "translate"], "lion_porting.translate"),
        },
    )

__all__ = [
    "Identification",
    "Report",
    "Translation",
    "assert_conforms",
    "convert",
    "identify",
    "translate",
]
