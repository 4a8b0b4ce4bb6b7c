"""The stock optimizers of each framework, and how near each can come to a rule."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lion_conformance._common.targets.spelling import LIBRARIES, OPTAX_BY_HAND, stock_path
from lion_core import Adafactor, Clip, Muon, NoDecay, Rule
from lion_core._frontend import KERAS_CLIPS, kind_and_limit, scheduled, stock_settings, to_arguments

from ..differences import Difference, differences
from ..relatives import relatives
from . import along_axes, code

_BY_RANK = NoDecay(max_rank=1)
_MASK = "mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)"
_OPTAX_CLIPS = {"value": "optax.clip", "global_norm": "optax.clip_by_global_norm"}


class Nearest(NamedTuple):
    """Code for a stock optimizer, and where that (`b`) departs from the rule (`a`)."""

    code: str
    lacks: tuple[Difference, ...]


class _Stock(NamedTuple):
    """A library's class or factory, which computes its dialect unless arguments say otherwise."""

    kind: type[Rule]
    like: str

    @property
    def path(self) -> str:
        return stock_path(self.kind, self.like)

    def takes(self, setting: str) -> bool:
        return setting in stock_settings(self.kind, self.like)

    def options_for(self, rule: Rule) -> dict[str, Mapping[str, Any]]:
        """By setting, the arguments that ask for the rule's value of it."""
        options = self.kind.dialects[self.like].options.items()
        return {name: asked for (name, value), asked in options if getattr(rule, name) == value}


def nearest(rule: Rule, framework: str) -> Nearest | None:
    """None if the framework has no optimizer of the rule's kind."""
    write = {"torch": _torch, "keras": _keras, "jax": _optax}[framework]
    stocks = [
        _Stock(kind, like)
        for kind in relatives(rule)
        for like in LIBRARIES[framework]
        if like in kind.dialects and _Stock(kind, like).path
    ]
    decay = "decoupled" if rule.decay == "cautious" else rule.decay
    plain = rule.replace(**scheduled.at_highest(rule._scheduled), decay=decay)  # None has those.
    stocks.sort(key=lambda stock: len(stock.options_for(plain)))  # AdamW, not Adam with an option.
    written = (write(stock, plain) for stock in stocks)
    best = min(written, key=lambda x: _distance(differences(plain, x[1])), default=None)
    return best and Nearest(best[0], differences(rule, best[1]))


def _distance(lacks: tuple[Difference, ...]) -> tuple[int, int]:
    """To lose a hyperparameter altogether is worse than to use it in another way."""
    return sum(not difference.in_formula for difference in lacks), len(lacks)


def _closest(stock: _Stock, rule: Rule) -> tuple[dict[str, Any], Rule]:
    """The arguments that bring a stock optimizer nearest to a rule, and what it then computes."""
    default = stock.kind(like=stock.like)
    settings = {name: getattr(rule, name) for name in rule._settings() if stock.takes(name)}
    if settings.get("nesterov") and (settings.get("momentum") == 0 or settings.get("dampening")):
        settings["nesterov"] = False  # torch refuses these.
    if isinstance(rule, Muon) and stock.like == "torch":
        takes = len(rule.ns_coefficients) == 3, rule.adjust_lr_fn in ("original", "match_rms_adamw")
        for name, is_taken in zip(("ns_coefficients", "adjust_lr_fn"), takes, strict=True):
            settings[name] = settings[name] if is_taken else getattr(default, name)
    if stock.like == "torch" and (settings.get("d", 1) or 0) < 1:  # Adafactor's least.
        del settings["d"]
    if stock.like == "keras":  # It needs a number where ours may be None.
        settings = {name: value for name, value in settings.items() if value is not None}
    if stock.like == "optax" and settings.get("eps1", 0) is None:
        del settings["eps1"]
    names = stock.kind.dialects[stock.like].names
    for name in names.keys() & settings.keys():  # One argument may stand for several settings.
        settings[name] = max(
            (settings[x] for x in settings if names.get(x) == names[name]), key=lambda x: x or 0
        )
    given = {k: v for k, v in settings.items() if k == "lr" or v != getattr(default, k)}
    arguments = to_arguments(stock.kind, stock.like, given)
    for name, asked in stock.options_for(rule).items():
        arguments |= asked
        settings[name] = getattr(rule, name)
    return arguments, default.replace(**settings)


def _torch(stock: _Stock, rule: Rule) -> tuple[str, Rule]:
    arguments, computed = _closest(stock, rule)
    if computed.clip:  # timm's Lamb, which clips unless told not to.
        limit = rule.clip.global_norm if rule.clip else None
        arguments["max_grad_norm"] = limit
        computed = computed.replace(clip=limit and Clip(global_norm=limit))
    if isinstance(computed, Adafactor) and arguments.keys() & {"eps1", "eps2"}:
        arguments = {name: x for name, x in arguments.items() if name not in ("eps1", "eps2")}
        arguments["eps"] = computed.eps1, computed.eps2
    params = "model.parameters()"
    if rule.no_decay == _BY_RANK and getattr(rule, "trust_ratio", None) != "unless_no_decay":
        matrices, vectors = (f"[p for p in {params} if p.ndim {x} 1]" for x in (">", "<="))
        groups = f"{{'params': {matrices}}}", f"{{'params': {vectors}, 'weight_decay': 0.0}}"
        params = "[" + "".join(f"\n        {group}," for group in groups) + "\n    ]"
        computed = computed.replace(no_decay=_BY_RANK)
    module = stock.path.rpartition(".")[0].replace("torch.optim", "torch")
    return code.script([module], stock.path, [params, *code.written(arguments)]), computed


def _keras(stock: _Stock, rule: Rule) -> tuple[str, Rule]:
    arguments, computed = _closest(stock, rule)
    if rule.clip:
        kind, limit = kind_and_limit(rule.clip)
        arguments[KERAS_CLIPS[kind]] = limit
    text = code.script(["keras"], stock.path, code.written(arguments))
    return text, computed.replace(clip=rule.clip)


def _optax(stock: _Stock, rule: Rule) -> tuple[str, Rule]:
    if stock.takes("eps_root") and getattr(rule, "eps_in_root", False):
        inside = rule._hypers["eps"] + rule._hypers["eps_root"]
        rule = rule.replace(eps=0.0, eps_root=inside, eps_in_root=False)
    # A factory's own L2 decay is the same transformation, but its mask has another name.
    own = stock.kind(like=stock.like).decay if stock.takes("weight_decay") else None
    l2 = bool(rule.weight_decay) and "l2" in (rule.decay, own)
    arguments, computed = _closest(stock, rule.replace(weight_decay=0.0) if l2 else rule)
    more, matched = along_axes.more_arguments(rule)
    if len(arguments.get("ns_coeffs", ())) > 3:
        del arguments["ns_coeffs"]  # optax counts its rows from the last step.
        matched["ns_coefficients"] = stock.kind()._defaults()["ns_coefficients"]
    written, computed = code.written(arguments | more), computed.replace(**matched)
    has_mask = bool(computed.weight_decay) and stock.path not in OPTAX_BY_HAND.values()
    masked = rule.no_decay == _BY_RANK and (l2 or has_mask)
    mask = [_MASK] if masked else []
    if masked:
        computed = computed.replace(no_decay=_BY_RANK)

    before = dict(_optax_gradient_steps(rule, l2, mask))
    computed = computed.replace(**{name: getattr(rule, name) for name in before})
    if l2:
        computed = computed.replace(decay="l2")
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
        arguments = ", ".join([repr(rule.weight_decay), *mask])
        yield "weight_decay", f"optax.add_decayed_weights({arguments})"
