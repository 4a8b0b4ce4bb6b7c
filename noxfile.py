"""The project's checks. `nox` runs what CI runs, and `nox -l` lists the rest."""

import os
import subprocess
import sys
import time
import venv
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

nox.options.sessions = ["ci"]
nox.options.default_venv_backend = "virtualenv"  # With pip, which honours local wheels.

ROOT = Path(__file__).parent
#: The frameworks take minutes to install, so the sessions that need them share an environment.
SHARED = ROOT / ".nox" / "shared"
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
PYTHON = str(SHARED / SCRIPTS / "python")
NO_TEST_SELECTED = 5  # An exit status of pytest.

#: What `python -m` runs for each part of the checks, by its name.
Parts = dict[str, list[str]]
LINT = {"ruff check": ["ruff", "check", "."], "ruff format": ["ruff", "format", "--check", "."]}
VECTORS = ["lion_conformance", "check", "--require"]
#: glibc would give each large temporary back to the system, and fault the next one in again.
KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}

# Packages are installed without bytecode. Compiling them anew would double every import's time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def run_shared(session: nox.Session, *arguments: str) -> None:
    """Run `python -m ...` in the shared environment."""
    prepare_shared(session)
    session.run(PYTHON, "-m", *arguments)


def prepare_shared(session: nox.Session) -> None:
    stamp = SHARED / "installed.txt"
    wanted = "".join(Path(name).read_text() for name in ("requirements-test.txt", "pyproject.toml"))
    if not stamp.exists() or stamp.read_text() != wanted:
        venv.create(SHARED, clear=True, with_pip=True)
        for packages in (["-U", "pip"], ["-r", "requirements-test.txt"], ["--no-deps", "timm"]):
            session.run(PYTHON, "-m", "pip", "install", "--no-compile", *packages, silent=True)
        stamp.write_text(wanted)


def run_parts(
    session: nox.Session, parts: Parts, fine: Sequence[int] = (0,), with_docs: bool = False
) -> None:
    """Keep each core busy with the next part, run them all, and name each one that failed."""
    runs = {}
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        if with_docs:  # It has its own environment, and the install leaves a core free.
            runs["docs"] = pool.submit(run_part, "docs", sys.executable, ["nox", "-s", "docs"])
        try:
            prepare_shared(session)
            runs |= {name: pool.submit(run_part, name, PYTHON, x) for name, x in parts.items()}
            failed = [name for name, run in runs.items() if run.result() not in fine]
        finally:
            pool.shutdown(cancel_futures=True)  # After Ctrl-C, begin no other part.
    if failed:
        session.error(f"failed: {', '.join(failed)}")


def run_part(name: str, python: str, arguments: list[str]) -> int:
    start = time.monotonic()
    result = subprocess.run(
        [python, "-m", *arguments],
        env={**os.environ, "OMP_NUM_THREADS": "1", **KEEP_HEAP},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    outcome = f"exit status {result.returncode} after {time.monotonic() - start:.0f} s"
    print(f"\n== {name}: {outcome}\n{result.stdout}", end="", flush=True)
    return result.returncode


@nox.session(python=False)
def ci(session: nox.Session) -> None:
    """Run `lint`, `types`, `docs`, `tests` and `conformance` side by side."""
    folders = pytest_in(default_folders())
    # The shortest come last, so that the cores end together.
    last = {"mypy": ["mypy"], "tests/core": folders.pop("tests/core")}
    run_parts(session, LINT | {"vectors": VECTORS} | folders | last, with_docs=True)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Check all code with ruff."""
    run_parts(session, LINT)


@nox.session(python=False)
def types(session: nox.Session) -> None:
    """Check the source with mypy."""
    run_shared(session, "mypy")


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """Run the tests, or pytest with the arguments after `--`."""
    if session.posargs:
        run_shared(session, "pytest", *session.posargs)
        return
    run_parts(session, pytest_in(default_folders()))


@nox.session(python=False)
def slow(session: nox.Session) -> None:
    """Run the sweeps that `tests` only samples, or those that the arguments after `--` select."""
    if session.posargs:
        run_shared(session, "pytest", "-m", "slow", *session.posargs)
        return
    run_parts(session, pytest_in(default_folders(), "-m", "slow"), fine=(0, NO_TEST_SELECTED))


@nox.session(python=False)
def upstream(session: nox.Session) -> None:
    """Point the libraries' own tests at our drop-in modules. Add `-- torch` for one library."""
    known = {folder.name: folder for folder in folders_in("tests/upstream")}
    if unknown := set(session.posargs) - set(known):
        session.error(f"there are no tests of {', '.join(unknown)}; there are {', '.join(known)}")
    run_parts(session, pytest_in([known[name] for name in session.posargs or known]))


def folders_in(parent: str) -> list[Path]:
    return sorted({path.parent for path in (ROOT / parent).glob("*/test_*.py")})


def default_folders() -> list[Path]:
    return [*folders_in("tests"), ROOT / "conformance"]


def pytest_in(folders: list[Path], *options: str) -> Parts:
    """A process for each folder: frameworks fix their devices and compilers when first imported."""
    largest_first = sorted(folders, key=lambda f: -sum(p.stat().st_size for p in f.rglob("*.py")))
    names = [folder.relative_to(ROOT).as_posix() for folder in largest_first]
    return {name: ["pytest", "-q", "--durations=8", *options, name] for name in names}


@nox.session(python=False)
def conformance(session: nox.Session) -> None:
    """Run the golden vectors on every backend. Add `-- --full` for all of them."""
    run_shared(session, *VECTORS, *session.posargs)


@nox.session(reuse_venv=True)
def docs(session: nox.Session) -> None:
    """Build the site in build/site, and fail on a broken link. Add `-- serve` to read it."""
    session.install("--no-compile", "mkdocs~=1.6", "mkdocs-material~=9.5")
    session.run("mkdocs", *(session.posargs or ["build"]))


@nox.session(python=False)
def generate(session: nox.Session) -> None:
    """Write all that derives from the rules' files: signatures, pages and vectors."""
    run_shared(session, "tools.generate")


@nox.session(python=False)
def benchmark(session: nox.Session) -> None:
    """Time the changed import against stock. Add `-- --rounds 1` for a tenth of the matrix."""
    run_shared(session, "benchmarks", *session.posargs)


@nox.session(python=False)
def peers(session: nox.Session) -> None:
    """Measure speed and memory beside other libraries, and those of the porting tools."""
    run_shared(session, "benchmarks.peers", *session.posargs)
    if not session.posargs:
        run_shared(session, "benchmarks.snapshots")
        run_shared(session, "benchmarks.snapshots", "--growth")
        run_shared(session, "benchmarks.traces")
        run_shared(session, "benchmarks.sparse", "torch")
        run_shared(session, "benchmarks.sparse", "keras")


@nox.session(python=False)
def huge(session: nox.Session) -> None:
    """Update a tensor of more than 2**31 elements, in about 10 GB of memory."""
    run_shared(session, "pytest", "-m", "huge", "tests/torch", "tests/jax")


@nox.session(python=False)
def arm(session: nox.Session) -> None:
    """Run the vectors on an emulated Arm processor. Needs qemu-user-static and micromamba."""
    session.run(sys.executable, "tools/arm.py", *session.posargs)


@nox.session
@nox.parametrize("folder", [nox.param(x, id=x.name) for x in folders_in("tests/cuda_ptx")])
def ptx(session: nox.Session, folder: Path) -> None:
    """Compile steps for a GPU without one, and read the code. Needs Linux."""
    session.install("pytest", "-e", ".", "-r", str(folder / "requirements.txt"))
    session.run("pytest", str(folder), *session.posargs, env={"JAX_PLATFORMS": "cpu"})


@nox.session
def fresh(session: nox.Session) -> None:
    """Install the last commit into empty environments, and follow the README in each."""
    installs = session.posargs or ["bare", "plot", "keras", "torch", "tensorflow", "jax", "all"]
    session.run("python", "tools/fresh_install.py", *installs)


@nox.session
def oldest(session: nox.Session) -> None:
    """The same with each framework at its lower bound. Needs Python 3.11 or 3.12."""
    installs = [f"oldest-{extra}" for extra in session.posargs or ["torch", "tensorflow", "jax"]]
    session.run("python", "tools/fresh_install.py", *installs)
