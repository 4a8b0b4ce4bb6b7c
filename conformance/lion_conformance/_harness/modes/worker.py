"""The process that runs one backend: a request as JSON in, and a line of JSON for each result out.

Its first line has the framework's "version" and whether it "has_device". Each further line is the
outcome of the next pair of a way and a vector in the request.
"""

import json
import os
import sys
from typing import Any

from .. import vectors
from .table import BACKENDS, WAYS


def main() -> None:
    # Frameworks print to stdout as they please, so keep the real one for results alone.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=results, flush=True)

    request = json.load(sys.stdin)
    backend, device = BACKENDS[request["backend"]], request["device"]
    has_device = backend.load().has_device(device)
    send({"version": sys.modules[backend.needs[0]].__version__, "has_device": has_device})
    for way, name in request["runs"] if has_device else ():
        send(WAYS[way].run(vectors.load(name), device, request["identical"]).to_json())


if __name__ == "__main__":
    main()
