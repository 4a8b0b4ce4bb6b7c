"""`python -m lion_conformance` is the `lion-suite` command."""

import sys

from ._cli import main

sys.exit(main())
