"""Install lion-suite as a new user would, and run `lion-suite check` and the README's quick starts.

Each install gets an empty environment in a temporary folder, outside the checkout. What is
committed is installed there from a wheel, and then from a git URL.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GIT_URL = "git+" + ROOT.as_uri().replace("://", "://localhost", 1)  # Older pips need a host.
ADAPTERS = {"torch": "lion_torch", "tensorflow": "lion_tf", "jax": "lion_jax"}


class Install(NamedTuple):
    extra: str = ""
    pins: tuple[str, ...] = ()
    is_oldest: bool = False


def lowest(extra: str) -> tuple[str, ...]:
    """The lower bounds of an extra. Ours too, where the frameworks' own bounds admit them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = project["optional-dependencies"][extra]
    if extra == "torch":
        bounds = bounds + project["dependencies"]
    return tuple(bound.replace(">=", "==") for bound in bounds)


INSTALLS = {
    "bare": Install(),
    "torch": Install("torch", ("torch==2.13.0",)),  # As in the tests; "all" is the newest.
    **{extra: Install(extra) for extra in ("tensorflow", "jax", "keras", "plot", "all")},
    **{f"oldest-{extra}": Install(extra, lowest(extra), True) for extra in ADAPTERS},
}


def run(*command: str | Path, cwd: Path) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def try_install(install: Install, wheel: Path, folder: Path) -> None:
    venv.create(folder, with_pip=True)
    scripts = folder / ("Scripts" if os.name == "nt" else "bin")
    name = f"lion-suite[{install.extra}]" if install.extra else "lion-suite"
    present = [extra for extra in ADAPTERS if install.extra in (extra, "all")]
    pip = (scripts / "pip", "-q")
    for url in [wheel.as_uri()] if install.is_oldest else [wheel.as_uri(), GIT_URL]:
        run(*pip, "uninstall", "-qy", "lion-suite", cwd=folder)
        run(*pip, "install", "--no-compile", f"{name} @ {url}", *install.pins, cwd=folder)
        run(scripts / "lion-suite", "check", "--require", "numpy", *present, cwd=folder)

    absent = {extra: adapter for extra, adapter in ADAPTERS.items() if extra not in present}
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    for sample in re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE):
        if not any(adapter in sample for adapter in absent.values()):
            run(scripts / "python", "-c", sample, cwd=folder)
    for extra, adapter in absent.items():
        command = [scripts / "python", "-c", f"import {adapter}"]
        error = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if f"[{extra}]" not in error.stderr:
            sys.exit(f"importing {adapter} does not name the {extra} extra:\n{error.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("installs", nargs="+", choices=INSTALLS)
    names = parser.parse_args().installs
    with tempfile.TemporaryDirectory() as wheels:
        build = ["-m", "pip", "wheel", "-q", "--no-deps", GIT_URL]
        run(sys.executable, *build, cwd=Path(wheels))
        (wheel,) = Path(wheels).glob("*.whl")
        for name in names:
            print(f"\n== {name}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                try_install(INSTALLS[name], wheel, Path(folder))


if __name__ == "__main__":
    main()
