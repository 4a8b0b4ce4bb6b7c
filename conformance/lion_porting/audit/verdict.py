"""What an audit concludes about one tensor."""

from dataclasses import dataclass, field


@dataclass
class Verdict:
    """It holds only what JSON does, since ranks exchange it.

    Attributes:
        lr: The effective one, at the last step. None if it was not measured, as for the others.
        decay: The effective weight decay, the loop's included.
        lost: The share of the steps that 16-bit weights rounded away.
        faults: A sentence for each.
        unjudged: A sentence for each thing that could not be told.
    """

    declared: str = "?"
    observed: str = "?"
    lr: float | None = None
    decay: float | None = None
    lost: float | None = None
    faults: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
