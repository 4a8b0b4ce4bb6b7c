"""What `peers` and the report on an accelerator measure, and the targets that it is held to."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

OURS, LIMIT, BUILT_IN = "lion-suite", "memory limit", "built-in rule"
FLOAT32_SLOTS = "float32 slots"


class Case(NamedTuple):
    """Contenders that run in turns, in one process, on the same tensors.

    Attributes:
        threads: On an accelerator they are not limited.
        slots: Our `slot_dtype`. With one, ours runs against itself with float32 slots.
    """

    suite: str
    rule: str = "Lion"
    model: str = "gpt2"
    dtype: str = "float32"
    threads: int = 2
    slots: str | None = None

    def __str__(self) -> str:
        name = f"{self.suite} {self.rule} {self.model} {self.dtype}"
        name = f"{name} {self.slots}" if self.slots else name
        return name if self.threads == 2 else f"{name} x{self.threads}"

    @property
    def backend(self) -> str:
        """As `lion-suite check` names it."""
        return {"jax": "jax", "keras": "tensorflow"}.get(self.suite.partition("-")[0], "torch")


#: Ours alone, on these shapes in turns.
SCALING = Case("torch-scaling", model="all")
SCALED_MODELS = ("gpt2", "resnet50", "gpt2-12m", "small", "small-10k")

TORCH_RULES = ("Lamb", "Yogi", "AdamW", "SGD", "Adagrad")
#: `lion_jax.step`, and its wanted speed against optax's.
JAX_STEPS = {
    Case("jax-step"): 3,
    Case("jax-step", "AdamW"): 1.2,
    Case("jax-step", "Lamb"): 2,
    Case("jax-step", dtype="bfloat16"): 1.5,
}
#: A user's own rules, against the built-in ones with the same slots.
OWN_CASES = [Case(s, r) for s in ("torch", "jax", "keras-xla") for r in ("Signum", "AdaBelief")]

INT8_CASES = [
    Case(suite, rule, "block" if suite == "keras-xla" else "gpt2", slots="int8")
    for suite in ("torch", "jax-step", "jax", "keras-xla")
    for rule in ("Lion", "AdamW")
]

#: In order: the first case compiles the kernel, and the second finds it in the cache.
CASES = list(
    dict.fromkeys(
        [
            Case("torch"),
            Case("torch-cached"),
            *(
                Case("torch", "Lion", model, dtype, threads)
                for model in ("gpt2", "resnet50", "small")
                for dtype in ("float32", "bfloat16")
                for threads in (2, 1)
            ),
            SCALING,
            *(Case("torch", rule) for rule in TORCH_RULES),
            Case("torch", "Adafactor", "block"),
            Case("training"),
            Case("jax"),
            Case("jax", model="small"),
            *JAX_STEPS,
            Case("keras-graph"),
            Case("keras-xla"),
            *OWN_CASES,
            *INT8_CASES,
        ]
    )
)

#: On an accelerator, the most telling first, since the time may run out.
AGAINST_FUSED = [
    Case("torch", "AdamW"),
    Case("torch", "AdamW", dtype="bfloat16"),
    Case("torch", "SGD"),
    Case("torch", "AdamW", "small"),
]
ACCELERATOR_CASES = [
    *AGAINST_FUSED,
    Case("jax", "AdamW"),
    Case("torch", "Adafactor", "block"),
    Case("torch", "Muon", "block"),
    Case("keras-xla"),
    Case("torch"),
    Case("jax"),
    Case("torch", dtype="bfloat16"),
    Case("torch", "Lamb"),
]


class Target(NamedTuple):
    """The least `quantity` among the contenders that `against` accepts is `ratio` times ours."""

    case: Case
    label: str
    against: Callable[[str], bool]
    ratio: float
    quantity: str = "step"


class Bound(NamedTuple):
    """Our `quantity` is at `most` so many seconds or bytes."""

    case: Case
    quantity: str
    most: float


def _named(case: Case, name: str, ratio: float, quantity: str = "step") -> Target:
    return Target(case, name, lambda other: other.startswith(name), ratio, quantity)


def is_peer(name: str) -> bool:
    return not name.startswith((OURS, LIMIT))


def is_eager_peer(name: str) -> bool:
    return is_peer(name) and "compiled" not in name


def level_with_peers(cases: Iterable[Case]) -> list[Target]:
    """The targets on an accelerator."""
    return [Target(case, "fastest peer", is_peer, 1) for case in cases]


TARGETS = [
    _named(Case("torch"), LIMIT, 1 / 1.15),
    Target(Case("torch"), "fastest eager peer", is_eager_peer, 3.5),
    Target(Case("torch"), "timm", lambda name: name.startswith("timm") and is_eager_peer(name), 3),
    _named(Case("torch"), "timm, compiled", 1.3),
    _named(Case("torch", dtype="bfloat16"), "optimi", 4),
    _named(Case("torch", model="small"), "optimi", 6),
    _named(Case("torch", "Lamb"), "timm", 4),
    _named(Case("torch", "Yogi"), "pytorch_optimizer", 6),
    *(_named(Case("torch", rule), "torch.optim", 1) for rule in ("AdamW", "SGD", "Adagrad")),
    _named(Case("torch", "Adafactor", "block"), "torch.optim", 2),
    *(_named(case, FLOAT32_SLOTS, 1 / 1.3) for case in INT8_CASES if case.suite == "torch"),
    _named(Case("torch", "AdamW", slots="int8"), "torchao", 1),
    _named(Case("jax"), "optax", 2.5),
    *(_named(case, "optax", speed) for case, speed in JAX_STEPS.items()),
    _named(Case("keras-graph"), "Keras", 2),
    _named(Case("keras-xla"), "Keras", 0.9),
    *(_named(case, BUILT_IN, 1 / 1.15) for case in OWN_CASES),
    _named(Case("jax", model="small"), "optax", 1 / 1.5, "first step"),
    _named(Case("jax", model="small"), "optax", 1 / 1.5, "first step's memory"),
    _named(Case("jax"), "optax", 1 / 2, "first step"),
    _named(Case("keras-xla"), "Keras", 1 / 2, "first step"),
]

_A_HUNDREDTH_OF_GPT2 = 5e6
BOUNDS = [
    Bound(Case("torch", "Adafactor", "block"), "extra memory", 1e6),
    Bound(Case("torch", "AdamW", slots="int8"), "extra memory", _A_HUNDREDTH_OF_GPT2),
    Bound(Case("torch"), "first step", 3),
    Bound(Case("torch-cached"), "first step", 1),
    *(
        Bound(Case(suite, rule, dtype=dtype), "extra memory", _A_HUNDREDTH_OF_GPT2)
        for suite in ("torch", "jax-step")
        for rule, dtype in [("Lion", "float32"), ("Lion", "bfloat16"), ("Lamb", "float32")]
    ),
]
