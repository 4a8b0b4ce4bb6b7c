"""The error for a framework that is not installed."""

from importlib.util import find_spec


def require(user: str, extra: str, *modules: str) -> None:
    """Raise an ImportError that names the extra, unless all `modules` are installed."""
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(
                f"{user} needs {module}, which is not installed. Install lion-suite's {extra!r} "
                f'extra: run `pip install ".[{extra}]"` in its source folder.',
                name=module,
            )
