"""An execution mode that loses its process, in the manner that its name says."""

import os
import sys
import time

from lion_conformance._harness.modes import Mode


class Lost(Mode):
    def run(self, *arguments):
        print("last words", flush=True)
        {
            "crash": lambda: os._exit(7),
            "exit": lambda: sys.exit(0),
            "hang": lambda: time.sleep(600),
        }[self.name]()
