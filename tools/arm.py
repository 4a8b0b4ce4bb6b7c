"""Run `lion-suite check` on aarch64, emulated by QEMU on any Linux machine.

Python and the C library come from conda-forge, and all else from aarch64 wheels. They are kept in
.nox/arm. Other arguments, such as --full or --vector, go to `lion-suite check`.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREFIX = ROOT / ".nox" / "arm"
#: It starts QEMU, so that a subprocess is emulated too without any change to the system.
PYTHON = PREFIX / "bin" / "emulated-python"
VERSION, GLIBC = "3.11", "2.28"
#: Beside each backend's extra. Later releases of torch bring gigabytes of CUDA to aarch64 too.
PINS = {"numpy": [], "torch": ["torch==2.9.1"], "jax": []}


def find(*names: str) -> str:
    found = next(filter(None, map(shutil.which, names)), None)
    return found or sys.exit(f"{names[0]} is not installed: see docs/contributing.md")


def create() -> None:
    qemu = find("qemu-aarch64-static", "qemu-aarch64")
    source = ["--platform", "linux-aarch64", "--override-channels", "--channel", "conda-forge"]
    packages = [f"python={VERSION}", f"sysroot_linux-aarch64={GLIBC}"]
    subprocess.run(
        [find("micromamba"), "create", "--yes", "--quiet", "--prefix", PREFIX, *source, *packages],
        env={**os.environ, "CONDA_OVERRIDE_GLIBC": GLIBC},
        check=True,
    )
    system = PREFIX / "aarch64-conda-linux-gnu" / "sysroot"
    # Wheels expect the system to have libstdc++ and libz. Neoverse N1 is Graviton 2's core.
    options = ["-cpu", "neoverse-n1", "-L", system, "-E", f"LD_LIBRARY_PATH={PREFIX / 'lib'}"]
    command = [qemu, *options, "-0", PYTHON, PREFIX / "bin" / f"python{VERSION}"]
    PYTHON.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    PYTHON.chmod(0o755)


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s arm --", description=__doc__)
    parser.add_argument("--backend", nargs="+", choices=PINS, default=list(PINS))
    args, for_check = parser.parse_known_args()
    if not PYTHON.exists():
        create()
    extras = ",".join(name for name in args.backend if name != "numpy")
    project = f"{ROOT}[{extras}]" if extras else str(ROOT)
    wanted = [project, *(pin for name in args.backend for pin in PINS[name])]
    # pip is emulated too, or it would choose the dependencies of this machine's processor.
    install = ["-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"]
    subprocess.run([PYTHON, *install, "--editable", *wanted], check=True)
    subprocess.run([PYTHON, "-c", "import platform; print(platform.machine())"], check=True)
    check = ["check", "--backend", *args.backend, "--require", "--timeout", "3000", *for_check]
    return subprocess.run([PYTHON, "-m", "lion_conformance", *check], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
