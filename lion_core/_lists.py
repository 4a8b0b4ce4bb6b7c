"""Lists in messages, cut short where they are long."""

_LISTED = 12


def shortened(lines: list[str]) -> list[str]:
    """The first few, and how many more there are."""
    extra = len(lines) - _LISTED
    return [*lines[:_LISTED], f"and {extra} more"] if extra > 1 else lines


def listed(names: list[str]) -> str:
    return ", ".join(shortened([repr(name) for name in names]))
