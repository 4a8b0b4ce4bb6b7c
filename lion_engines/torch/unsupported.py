"""The one error for which a class of `lion_torch.optim` falls back to torch's step."""

from collections.abc import Iterator
from contextlib import contextmanager


class Unsupported(TypeError, ValueError):
    """Input that we do not take, but torch.optim may. Nothing has changed when it is raised."""


@contextmanager
def unsupported() -> Iterator[None]:
    """Around checks of the user's input, and nothing else: it declares their errors."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from None
