"""The project's checks. `nox` runs what CI runs, and `nox -l` lists the rest."""

import os
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "docs", "tests", "conformance"]
nox.options.default_venv_backend = "virtualenv"  # With pip, which honours local wheels.

ROOT = Path(__file__).parent
#: The frameworks take minutes to install, so the sessions that need them share an environment.
SHARED = ROOT / ".nox" / "shared"
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
PYTHON = str(SHARED / SCRIPTS / "python")
NO_TEST_SELECTED = 5  # An exit status of pytest.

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


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Check all code with ruff."""
    run_shared(session, "ruff", "check", ".")
    run_shared(session, "ruff", "format", "--check", ".")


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
    run_folders(session, default_folders())


@nox.session(python=False)
def slow(session: nox.Session) -> None:
    """Run the sweeps that `tests` only samples."""
    run_folders(session, default_folders(), "-m", "slow")


@nox.session(python=False)
def upstream(session: nox.Session) -> None:
    """Point the libraries' own tests at our drop-in modules. Add `-- torch` for one library."""
    known = {folder.name: folder for folder in folders_in("tests/upstream")}
    if unknown := set(session.posargs) - set(known):
        session.error(f"there are no tests of {', '.join(unknown)}; there are {', '.join(known)}")
    run_folders(session, [known[name] for name in session.posargs or known])


def folders_in(parent: str) -> list[Path]:
    return sorted({path.parent for path in (ROOT / parent).glob("*/test_*.py")})


def default_folders() -> list[Path]:
    return [*folders_in("tests"), ROOT / "conformance"]


def run_folders(session: nox.Session, folders: list[Path], *options: str) -> None:
    """A process for each folder: frameworks fix their devices and compilers when first imported."""
    prepare_shared(session)
    folders = [folder.relative_to(ROOT) for folder in folders]
    largest_first = sorted(folders, key=lambda f: -sum(p.stat().st_size for p in f.rglob("*.py")))
    largest_first.sort(key=lambda folder: folder.name == "core")  # It is large, but the quickest.
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        codes = list(pool.map(lambda folder: run_folder(folder, options), largest_first))
    fine = {0, NO_TEST_SELECTED} if options else {0}
    if failed := [str(f) for f, code in zip(largest_first, codes, strict=True) if code not in fine]:
        session.error(f"tests failed in {', '.join(failed)}")


def run_folder(folder: Path, options: tuple[str, ...]) -> int:
    result = subprocess.run(
        [PYTHON, "-m", "pytest", "-q", "--durations=8", *options, folder],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(f"\n{folder}\n{result.stdout}", end="", flush=True)
    return result.returncode


@nox.session(python=False)
def conformance(session: nox.Session) -> None:
    """Run the golden vectors on every backend. Add `-- --full` for all of them."""
    run_shared(session, "lion_conformance", "check", *session.posargs, "--require")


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
