"""The sources and pages, and then, from the new sources, the vectors and the public names."""

import subprocess
import sys

from . import ROOT, texts

for path, text in texts().items():
    path.write_text(text, encoding="utf-8")
for module in ("conformance.generate", "tests.project.surface"):
    subprocess.run([sys.executable, "-m", module], cwd=ROOT, check=True)
