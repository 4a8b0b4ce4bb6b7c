"""Pairs of one of our rules and the stock optimizer that it must follow."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from pkgutil import resolve_name

import keras
import lion_pytorch
import optax
import torch
from lion_pytorch import cautious_lion

from lion_core import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    AdEMAMix,
    Clip,
    Lamb,
    Lion,
    NAdam,
    Prodigy,
    RMSprop,
    Rule,
    Schedule,
    ScheduleFreeAdamW,
    Yogi,
)
from lion_core._define import spelling
from lion_core._util import checks
from tests.support import timm_optim
from tests.support.rules import SHAPELESS

from . import formulas
from .libraries import run_keras, run_optax, run_optax_anew, run_torch
from .stream import START

#: Of the distance travelled.
TOLERANCE = 1e-11
#: Keras rounds some uses of its arguments through float32, which moves `1 - 0.999` by 1.3e-5 of
#: itself, and that weighs more where decay cancels a step. So its defaults are also compared as
#: numbers, and the cases whose numbers are exact in float32 are held to `TOLERANCE`.
KERAS_DEFAULTS_TOLERANCE = 5e-5
#: Keras's Nadam rounds its constant 0.96 through float32, by 2.2e-8, in some of its uses.
KERAS_NADAM_TOLERANCE = 1e-7


@dataclass
class Case:
    rule: Rule
    run: Callable
    tolerance: float = TOLERANCE

    @cached_property
    def stock(self):
        return self.run()


#: Numbers that are exact in float32, by the check that they must pass.
_EXACT = {checks.decay_rate: 0.75, checks.fraction: 0.75, checks.whole_number: 4}
_EXACT |= dict.fromkeys([checks.non_negative, checks.positive, checks.finite], 0.125)
_EXACT_BY_NAME = {"lr": 2**-6, "eps": 2**-20, "threshold": 4.5}
_EXACT_BY_NAME |= dict.fromkeys(("alpha_warmup", "beta3_warmup"), 6.0)
#: Their cases are written out below.
_BY_HAND = ("timm", "lion-pytorch")


def _exact(name, check):
    if isinstance(check, checks.Optional):
        return _exact(name, check.given)
    if name == "betas":
        return (0.75, 0.875, 0.9375)[: check.length]
    return _EXACT_BY_NAME.get(name) or _EXACT[check]


def _every_stock_optimizer():
    """With its defaults, with other numbers, and with each option, as its dialect describes it."""
    for kind, like in ((x, like) for x in SHAPELESS.values() for like in x.dialects):
        if like in _BY_HAND or not kind.dialects[like].optimizer:
            continue
        taken = {name: kind._settings()[name] for name in spelling.stock_settings(kind, like)}
        numbers = {
            name: _exact(name, about.check)
            for name, about in taken.items()
            if not about.choices and name != "dampening"  # torch refuses it with nesterov.
        }
        yield _stock_case(kind, like, {})
        yield _stock_case(kind, like, numbers)
        for name in (name for name, about in taken.items() if about.choices):
            yield _stock_case(kind, like, {**numbers, name: not getattr(kind(like=like), name)})
        for (name, value), asked in kind.dialects[like].options.items():
            yield _stock_case(kind, like, numbers, {name: value}, asked)
        if like not in spelling.USUAL:
            yield from _clipped_by_torch(kind, like, resolve_name(kind.dialects[like].optimizer))
        for variant in kind.dialects[like]._family()[1:]:
            yield from _variant_cases(kind, like, variant, numbers)


def _variant_cases(kind, like, variant, numbers):
    """With every combination of its options."""
    for size in range(len(variant.options) + 1):
        for chosen in combinations(variant.options, size):
            theirs = {k: v for option in chosen for k, v in variant.options[option].items()}
            ours = {**variant.settings, **dict(chosen)}
            yield _stock_case(kind, like, numbers, ours, theirs, variant.optimizer)


def _stock_case(kind, like, both, ours=None, theirs=None, path=None):
    rule = kind(like=like, **{**(ours or {}), **both})
    arguments = spelling.to_arguments(kind, like, both) | (theirs or {})
    stock = resolve_name(path or kind.dialects[like].optimizer)
    if like == "optax":
        arguments.pop("learning_rate", None)
        run = run_optax_anew if kind is ScheduleFreeAdamW else run_optax
        return Case(rule, partial(run, stock, rule.lr, **arguments))
    if like != "keras":
        return Case(rule, partial(run_torch, stock, **arguments))
    tolerance = TOLERANCE if both else KERAS_DEFAULTS_TOLERANCE
    if both and kind is NAdam:
        tolerance = KERAS_NADAM_TOLERANCE
    return Case(rule, partial(run_keras, stock, **arguments), tolerance)


def _torch_cases():
    def same(kind, **arguments):
        stock = getattr(torch.optim, kind.__name__)
        return Case(kind(like="torch", **arguments), partial(run_torch, stock, **arguments))

    yield same(SGD, momentum=0.9)
    yield same(SGD, momentum=0.8, dampening=0.3, weight_decay=0.1)
    yield same(SGD, momentum=0.9, nesterov=True, weight_decay=0.1)
    yield same(Adagrad, lr_decay=0.1, initial_accumulator_value=0.2, eps=1e-3)
    yield same(Adam, amsgrad=True, betas=(0.8, 0.9), eps=1e-5)
    yield same(AdamW, amsgrad=True, betas=(0.8, 0.9), weight_decay=0.0)
    yield same(RMSprop, momentum=0.9, alpha=0.8, eps=1e-4)
    yield same(RMSprop, momentum=0.5, centered=True, weight_decay=0.1)
    yield Case(
        AdamW(like="torch", no_decay=["plain"]),
        partial(run_torch, torch.optim.AdamW, no_decay=["plain"]),
    )
    by_value = partial(torch.nn.utils.clip_grad_value_, clip_value=0.5)
    yield Case(
        SGD(like="torch", clip=Clip(value=0.5), weight_decay=0.1),
        partial(run_torch, torch.optim.SGD, clip=by_value, weight_decay=0.1),
    )


def _clipped_by_torch(kind, like, stock):
    # Only a limit below torch's 1e-6 lets that number show in a rule that ignores the scale.
    for limit, decay in ((0.5, 0.1), (1e-7, 0.0)):
        clip = partial(torch.nn.utils.clip_grad_norm_, max_norm=limit)
        # Steps of 1e-6 would leave `p0 - p` with few digits.
        both = {"weight_decay": decay} | ({"d0": 0.125} if kind is Prodigy else {})
        rule = kind(like=like, clip=Clip(global_norm=limit), **both)
        yield Case(rule, partial(run_torch, stock, clip=clip, **both))


def _prodigy_cases():
    """With a `d` that grows."""
    growing = {"d0": 0.125, "d_coef": 8.0, "weight_decay": 0.125}
    for like in Prodigy.dialects:
        for more in ({"safeguard_warmup": True}, {"betas": (0.0, 0.875)}):
            yield _stock_case(Prodigy, like, growing | more)


def _lion_pytorch_cases():
    def case(stock, ours, theirs, **both):
        rule = Lion(like="lion-pytorch", **ours, **both)
        return Case(rule, partial(run_torch, stock, **theirs, **both))

    plain, cautious = lion_pytorch.Lion, cautious_lion.Lion
    relative, decoupled = {"decay_scale": "relative"}, {"decoupled_weight_decay": True}
    yield case(plain, {}, {})
    yield case(plain, {}, {}, lr=0.01, betas=(0.95, 0.98), weight_decay=0.5)
    yield case(plain, relative, decoupled, weight_decay=1e-3)
    yield from _clipped_by_torch(Lion, "lion-pytorch", plain)
    yield case(cautious, {"caution": True}, {})
    yield case(cautious, {"caution": True} | relative, decoupled, weight_decay=1e-3)
    for factor in (1e-6, 0.3, 1.0):
        ours = {"caution": True, "caution_factor": factor}
        yield case(cautious, ours, {"cautious_factor": factor}, weight_decay=0.1)
    # lion-pytorch computes this decay in float32, so these numbers are exact in it.
    exact = {"lr": 2**-6, "weight_decay": 0.5}
    ours = {"cautious_decay": True}
    yield case(cautious, ours, {"cautious_wd": True, "cautious_factor": 1.0}, **exact)
    yield case(cautious, ours | {"caution": True}, {"cautious_wd": True}, **exact)


def _timm_cases():
    stock = {
        Lion: timm_optim.load("lion").Lion,
        Lamb: timm_optim.load("lamb").Lamb,
        RMSprop: timm_optim.load("rmsprop_tf").RMSpropTF,
    }

    def case(kind, ours=None, theirs=None, **both):
        rule = kind(like="timm", **(ours or {}), **both)
        return Case(rule, partial(run_torch, stock[kind], **(theirs or {}), **both))

    for kind in stock:
        yield case(kind)
        yield case(kind, lr=0.02, weight_decay=0.1)
    yield case(Lion, maximize=True, betas=(0.5, 0.8), weight_decay=0.1)
    yield case(Lion, caution=True, weight_decay=0.1)
    yield case(Lion, {"decay_scale": "squared"}, {"corrected_weight_decay": True}, weight_decay=0.1)
    yield case(Lamb, weight_decay=0.0)
    yield case(Lamb, no_decay=["plain"])
    yield case(Lamb, trust_clip=True, betas=(0.8, 0.9), eps=1e-4)
    yield case(Lamb, {"trust_ratio": "always"}, {"always_adapt": True}, weight_decay=0.0)
    yield case(Lamb, {"clip": None}, {"max_grad_norm": None})
    yield case(Lamb, {"bias_correction": "none"}, {"bias_correction": False})
    yield case(Lamb, {"decay": "decoupled"}, {"decoupled_decay": True})
    yield case(RMSprop, momentum=0.9, alpha=0.8, eps=1e-3)
    yield case(RMSprop, momentum=0.9, centered=True, weight_decay=0.1)
    yield case(RMSprop, {"lr_in_buffer": False}, {"lr_in_momentum": False}, momentum=0.9)
    yield case(RMSprop, {"decay": "decoupled"}, {"decoupled_decay": True}, weight_decay=0.1)
    yield from _clipped_by_torch(RMSprop, "timm", stock[RMSprop])
    yield from _clipped_by_torch(Lion, "timm", stock[Lion])


def _optax_cases():
    def case(kind, ours=None, theirs=None, **both):
        rule = kind(like="optax", **(ours or {}), **both)
        factory = getattr(optax, kind.__name__.lower())
        return Case(rule, partial(run_optax, factory, rule.lr, **(theirs or {}), **both))

    betas = {"betas": (0.8, 0.9)}, {"b1": 0.8, "b2": 0.9}
    masked = {"no_decay": ["plain"]}, {"mask": {name: name != "plain" for name in START}}
    for kind in (Lion, Lamb, AdamW):
        yield case(kind, *betas, weight_decay=0.0)
        yield case(kind, *masked, weight_decay=0.1)
    for kind in (Lamb, Adam, AdamW):
        yield case(kind, eps=1e-5, eps_root=1e-9)
    yield case(SGD, momentum=0.9)
    yield case(SGD, momentum=0.9, nesterov=True)
    yield case(Yogi, *betas, eps=1e-5)
    rising = Schedule(warmup_steps=4, start=0.5, peak=0.875)
    theirs = dict.fromkeys(("b3", "alpha"), optax.linear_schedule(0.5, 0.875, 4))
    rule = AdEMAMix(betas=(0.9, 0.999, rising), alpha=rising)
    yield Case(rule, partial(run_optax, optax.contrib.ademamix, rule.lr, **theirs))
    yield case(Adagrad, initial_accumulator_value=0.0, eps=1e-4)
    yield case(RMSprop, {"alpha": 0.8}, {"decay": 0.8}, momentum=0.9)
    yield case(RMSprop, centered=True, momentum=0.5)
    yield case(RMSprop, centered=True, bias_correction=True, eps=1.0)  # v - mean**2 starts at 0.
    yield case(RMSprop, {"eps_in_root": False}, {"eps_in_sqrt": False}, eps=1e-4)
    yield case(RMSprop, {"initial_accumulator_value": 0.5}, {"initial_scale": 0.5})
    yield case(SGD, {"clip": Clip(global_norm=0.5)}, {"clip": optax.clip_by_global_norm(0.5)})
    yield case(Adam, {"clip": Clip(value=0.5)}, {"clip": optax.clip(0.5)})
    for decay in ("l2", "decoupled"):
        rule = Yogi(like="optax", weight_decay=0.1, decay=decay)
        yield Case(rule, partial(run_optax, _decayed_yogi, rule.lr, l2=decay == "l2"))


def _decayed_yogi(learning_rate, l2):
    """No library's Yogi has a weight decay, but optax has the parts."""
    parts = [optax.scale_by_yogi(), optax.add_decayed_weights(0.1)]
    return optax.chain(*parts[:: -1 if l2 else 1], optax.scale_by_learning_rate(learning_rate))


def _keras_cases():
    def case(kind, ours=None, theirs=None, **both):
        rule = kind(like="keras", **(ours or {}), **both)
        stock = getattr(keras.optimizers, kind.__name__)
        return Case(rule, partial(run_keras, stock, **(theirs or {}), **both))

    def exact(kind, ours=None, theirs=None, **both):
        ours, theirs = {"lr": 2**-6, **(ours or {})}, {"learning_rate": 2**-6, **(theirs or {})}
        if hasattr(kind(), "betas"):
            ours["betas"] = theirs["beta_1"], theirs["beta_2"] = 0.75, 0.875
        if hasattr(kind(), "eps"):
            ours["eps"] = theirs["epsilon"] = 2**-20
        if kind is Adagrad:
            both.setdefault("initial_accumulator_value", 0.125)
        return case(kind, ours, theirs, **both)

    yield exact(Lamb, weight_decay=0.125, no_decay=["plain"])
    yield exact(SGD, momentum=0.75)
    yield exact(SGD, momentum=0.75, nesterov=True, weight_decay=0.125)
    yield exact(Adagrad, initial_accumulator_value=0.0)
    yield exact(Adam, amsgrad=True)
    yield exact(RMSprop, {"alpha": 0.75}, {"rho": 0.75}, momentum=0.5, weight_decay=0.125)
    yield exact(RMSprop, centered=True)
    yield exact(SGD, {"clip": Clip(value=0.5)}, {"clipvalue": 0.5})
    yield exact(SGD, {"clip": Clip(norm=0.5)}, {"clipnorm": 0.5}, weight_decay=0.125)
    yield exact(SGD, {"clip": Clip(global_norm=0.5)}, {"global_clipnorm": 0.5})


def _written_out_cases():
    def case(kind, like, formula, **both):
        rule = kind(like=like, **both)
        return Case(rule, partial(formulas.run_formula, formula, rule.lr, **both))

    for kind in (SGD, Adagrad, RMSprop, Yogi, Adam, AdamW):
        yield case(kind, "tff", getattr(formulas, f"tff_{kind.__name__.lower()}"))
    yield case(SGD, "tff", formulas.tff_sgd, momentum=0.9)
    yield case(Lamb, "flax", formulas.flax_lamb)
    yield case(Lamb, "flax", formulas.flax_lamb, weight_decay=0.1)
    without = Lamb(like="flax", weight_decay=0.1, no_decay=["."])
    yield Case(without, partial(formulas.run_formula, formulas.flax_lamb, without.lr))


CASES = [
    *_every_stock_optimizer(),
    *_torch_cases(),
    *_prodigy_cases(),
    *_lion_pytorch_cases(),
    *_timm_cases(),
    *_optax_cases(),
    *_keras_cases(),
    *_written_out_cases(),
]
