"""The stock optimizers of each framework, and how near each can come to a rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lion_core import Clip, NoDecay, Rule
from lion_core._clip import kind_and_limit
from lion_core._define.registry import BUILT_IN
from lion_core._porting.differences import Difference, differences

from ..._common.targets.spelling import KERAS_CLIPS
from . import code


@dataclass(frozen=True)
class _Stock:
    """A class or factory, which computes its dialect unless an argument says otherwise.

    Attributes:
        takes: The settings that it has an argument for, beside the lr.
        options: By a setting and one value of it, the arguments that ask for that value.
    """

    path: str
    rule: str
    like: str
    takes: str
    options: dict[tuple[str, Any], dict[str, Any]] = field(default_factory=dict)


_ADAM = "betas eps weight_decay"
_DECOUPLED = {("decay", "decoupled"): {"decoupled_decay": True}}
_TORCH = [
    _Stock("torch.optim.SGD", "SGD", "torch", "momentum dampening weight_decay nesterov maximize"),
    _Stock(
        "torch.optim.Adagrad",
        "Adagrad",
        "torch",
        "lr_decay weight_decay initial_accumulator_value eps maximize",
    ),
    _Stock("torch.optim.Adam", "Adam", "torch", f"{_ADAM} amsgrad maximize"),
    _Stock("torch.optim.AdamW", "AdamW", "torch", f"{_ADAM} amsgrad maximize"),
    _Stock(
        "torch.optim.RMSprop",
        "RMSprop",
        "torch",
        "alpha eps weight_decay momentum centered maximize",
    ),
    _Stock(
        "timm.optim.RMSpropTF",
        "RMSprop",
        "timm",
        "alpha eps weight_decay momentum centered",
        {**_DECOUPLED, ("lr_in_buffer", False): {"lr_in_momentum": False}},
    ),
    _Stock(
        "timm.optim.Lion",
        "Lion",
        "timm",
        "betas weight_decay caution maximize",
        {("decay_scale", "squared"): {"corrected_weight_decay": True}},
    ),
    _Stock(
        "lion_pytorch.Lion",
        "Lion",
        "lion-pytorch",
        "betas weight_decay",
        {("decay_scale", "relative"): {"decoupled_weight_decay": True}},
    ),
    _Stock(
        "timm.optim.Lamb",
        "Lamb",
        "timm",
        f"{_ADAM} trust_clip",
        {
            **_DECOUPLED,
            ("bias_correction", "none"): {"bias_correction": False},
            ("trust_ratio", "always"): {"always_adapt": True},
            ("trust_ratio", "unless_no_decay"): {"always_adapt": True},
        },
    ),
]
_KERAS = [
    _Stock(f"keras.optimizers.{rule}", rule, "keras", f"{takes} weight_decay")
    for rule, takes in {
        "SGD": "momentum nesterov",
        "Adagrad": "initial_accumulator_value eps",
        "Adam": "betas eps amsgrad",
        "AdamW": "betas eps amsgrad",
        "RMSprop": "alpha momentum eps centered",
        "Lion": "betas",
        "Lamb": "betas eps",
    }.items()
]
_OPTAX = [
    _Stock(f"optax.{rule.lower()}", rule, "optax", takes)
    for rule, takes in {
        "SGD": "momentum nesterov",
        "Adagrad": "initial_accumulator_value eps",
        "Adam": "betas eps eps_root",
        "AdamW": f"{_ADAM} eps_root",
        "RMSprop": "alpha eps initial_accumulator_value eps_in_root centered momentum",
        "Lion": "betas weight_decay",
        "Lamb": f"{_ADAM} eps_root",
        "Yogi": "betas eps",
    }.items()
]

_BY_RANK = NoDecay(max_rank=1)
_MASK = "mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)"
_OPTAX_CLIPS = {"value": "optax.clip", "global_norm": "optax.clip_by_global_norm"}


class Nearest(NamedTuple):
    """Code for a stock optimizer, and where that (`b`) departs from the rule (`a`)."""

    code: str
    lacks: tuple[Difference, ...]


def nearest(rule: Rule, framework: str) -> Nearest | None:
    """None if the framework has no optimizer of the rule's kind."""
    write, stocks = _FRAMEWORKS[framework]
    found = []
    for stock in sorted(stocks, key=lambda x: x.rule != rule._name):
        if stock.rule.removesuffix("W") == rule._name.removesuffix("W"):
            text, computed = write(stock, rule)
            found.append(Nearest(text, differences(rule, computed)))
    return min(found, key=_distance, default=None)


def _distance(found: Nearest) -> tuple[int, int]:
    """To lose a number altogether is worse than to use it in another way."""
    return sum(not difference.switch for difference in found.lacks), len(found.lacks)


def _closest(stock: _Stock, rule: Rule, framework: str) -> tuple[dict[str, Any], Rule]:
    """The arguments that bring a stock optimizer nearest to a rule, and what it then computes."""
    default = BUILT_IN[stock.rule](like=stock.like)
    settings = {name: getattr(rule, name) for name in ("lr", *stock.takes.split())}
    if settings.get("nesterov") and (not settings["momentum"] or settings.get("dampening")):
        settings["nesterov"] = False  # torch refuses these.
    given = {k: v for k, v in settings.items() if k == "lr" or v != getattr(default, k)}
    arguments = code.spelled(given, rule, framework)
    for (name, value), asked in stock.options.items():
        if getattr(rule, name) == value:
            arguments |= asked
            settings[name] = value
    return arguments, type(default)(like=stock.like, **settings)


def _torch(stock: _Stock, rule: Rule) -> tuple[str, Rule]:
    arguments, computed = _closest(stock, rule, "torch")
    if computed.clip:  # timm's Lamb, which clips unless told not to.
        limit = rule.clip.global_norm if rule.clip else None
        arguments["max_grad_norm"] = limit
        computed = computed._with(clip=limit and Clip(global_norm=limit))
    params = "model.parameters()"
    if rule.no_decay == _BY_RANK and getattr(rule, "trust_ratio", None) != "unless_no_decay":
        matrices, vectors = (f"[p for p in {params} if p.ndim {x} 1]" for x in (">", "<="))
        groups = f"{{'params': {matrices}}}", f"{{'params': {vectors}, 'weight_decay': 0.0}}"
        params = "[" + "".join(f"\n        {group}," for group in groups) + "\n    ]"
        computed = computed._with(no_decay=_BY_RANK)
    module = stock.path.rpartition(".")[0].replace("torch.optim", "torch")
    return code.script([module], stock.path, [params, *code.written(arguments)]), computed


def _keras(stock: _Stock, rule: Rule) -> tuple[str, Rule]:
    arguments, computed = _closest(stock, rule, "keras")
    if rule.clip:
        kind, limit = kind_and_limit(rule.clip)
        arguments[KERAS_CLIPS[kind]] = limit
    text = code.script(["keras"], stock.path, code.written(arguments))
    return text, computed._with(clip=rule.clip)


def _optax(stock: _Stock, rule: Rule) -> tuple[str, Rule]:
    if "eps_root" in stock.takes and getattr(rule, "eps_in_root", False):
        inside = rule._hypers["eps"] + rule._hypers["eps_root"]
        rule = rule._with(eps=0.0, eps_root=inside, eps_in_root=False)
    decay = rule._hypers["weight_decay"]
    l2 = bool(decay) and rule.decay == "l2"
    arguments, computed = _closest(stock, rule._with(weight_decay=0.0) if l2 else rule, "jax")
    written = code.written(arguments)
    masked = rule.no_decay == _BY_RANK and (l2 or bool(computed._hypers["weight_decay"]))
    mask = [_MASK] if masked else []
    if masked:
        computed = computed._with(no_decay=_BY_RANK)

    before = dict(_optax_gradient_steps(rule, l2, mask))
    computed = computed._with(**{name: getattr(rule, name) for name in before})
    if l2:
        computed = computed._with(decay="l2")
    else:
        written += mask
    modules = ["jax", "optax"] if masked else ["optax"]
    if not before:
        return code.script(modules, stock.path, written), computed
    parts = [*before.values(), f"{stock.path}({', '.join(written)})"]
    return code.script(modules, "optax.chain", parts), computed


def _optax_gradient_steps(rule: Rule, l2: bool, mask: list[str]) -> Iterator[tuple[str, str]]:
    """The settings that act on the gradient, in their order, each with its transformation."""
    if rule.maximize:
        yield "maximize", "optax.scale(-1.0)"
    if rule.clip:
        kind, limit = kind_and_limit(rule.clip)
        if kind in _OPTAX_CLIPS:
            yield "clip", f"{_OPTAX_CLIPS[kind]}({limit!r})"
    if l2:
        arguments = ", ".join([repr(rule._hypers["weight_decay"]), *mask])
        yield "weight_decay", f"optax.add_decayed_weights({arguments})"


_FRAMEWORKS: dict[str, tuple[Callable[[_Stock, Rule], tuple[str, Rule]], list[_Stock]]] = {
    "torch": (_torch, _TORCH),
    "keras": (_keras, _KERAS),
    "jax": (_optax, _OPTAX),
}
