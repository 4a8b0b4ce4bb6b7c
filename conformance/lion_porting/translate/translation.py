"""Read the source, and write our equivalent and the nearest stock optimizer."""

import textwrap
from dataclasses import dataclass
from typing import Any

from lion_conformance._common.targets.spelling import LIBRARIES
from lion_core import Rule

from . import code, stock
from .source import Source, read

FRAMEWORKS = tuple(LIBRARIES)


@dataclass(frozen=True, kw_only=True)
class Translation:
    """What `translate` wrote. Print it for all of this as one script.

    Each piece of code assigns to `optimizer`. In torch it reads a `model`.

    Attributes:
        rule: What the source computes.
        code: Builds our optimizer for that rule.
        stock_code: Builds the nearest stock optimizer, or None if there is none of this kind.
        lacks: The settings that the stock optimizer cannot match, each with the source's value and
            its own. Without any, it computes the same up to rounding.
        notes: What else there is to know, in sentences.
    """

    rule: Rule
    code: str
    stock_code: str | None
    lacks: dict[str, tuple[Any, Any]]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        """The stock optimizer is commented out, so that the script builds ours."""
        lines = [f"# {note}" for note in self.notes]
        lines += ["# Ours, with the same formula:", self.code, ""]
        if self.stock_code is None:
            return "\n".join([*lines, f"# This framework has no stock {self.rule._name}."])
        if self.lacks:
            lines.append("# The nearest stock optimizer, which computes something else:")
        else:
            lines.append("# The stock optimizer with the same formula:")
        for name, (wanted, own) in self.lacks.items():
            lines.append(f"#   it lacks {name}={wanted!r}, and has {own!r}")
        commented = textwrap.indent(self.stock_code.replace("\n\n", "\n"), "# ")
        return "\n".join([*lines, commented])


def translate(source: Any, to: str) -> Translation:
    """Write the code that computes, in another framework, what an optimizer does.

    That framework need not be installed.

    Args:
        source: A torch or Keras optimizer, a torch scheduler, an optax transformation, a rule, or
            whatever `identify` takes. Or text: a `module:name`, or a call with literals, such as
            "torch.optim.AdamW(lr=3e-4)". One whose formula is not known is probed with `identify`.
        to: "torch", "keras" or "jax".

    Raises:
        ValueError: None of our rules reproduces the source, or it has an option that no rule holds.
        TypeError: The source is of no known kind, or calls `sys.exit`.

    Example:
        >>> from lion_core import Lion
        >>> print(translate(Lion(lr=3e-4), to="jax").code)
        import lion_jax
        <BLANKLINE>
        optimizer = lion_jax.lion(learning_rate=0.0003)
    """
    if to not in FRAMEWORKS:
        raise ValueError(f"to must be one of {', '.join(map(repr, FRAMEWORKS))}, got {to!r}")
    return written(read(source), to)


def written(source: Source, to: str) -> Translation:
    rule, notes = source.rule, source.left_out + source.notes
    if rule.no_decay and rule.no_decay.names:
        notes += ("no_decay matches names, which differ between frameworks: check its patterns.",)
    found = stock.nearest(rule, to)
    lacks = {x.setting: (x.a, x.b) for x in found.lacks} if found else {}
    return Translation(
        rule=rule,
        code=code.ours(rule, to),
        stock_code=found.code if found else None,
        lacks=lacks,
        notes=notes,
    )
