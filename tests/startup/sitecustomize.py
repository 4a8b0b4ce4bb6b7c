"""What each process of the tests runs first. conftest.py puts this folder on their path.

At Python's defaults, collecting garbage among the frameworks' objects takes a fifth of a short run.
"""

import gc

gc.set_threshold(20_000)
