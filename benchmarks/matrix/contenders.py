"""For a cell, the same program twice: with stock's import, and with ours."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from itertools import cycle
from typing import Any

from tests.support.timm_optim import resolve_name

from ..cases import OURS
from ..measure import Prepared
from . import models
from .cells import INTERFACES, Cell

_LR = 1e-4


def contenders(cell: Cell, seed: int) -> dict[str, Prepared]:
    library = INTERFACES[cell.interface].library
    shapes = models.shapes_of(cell.model, seed, cell.rule, outputs_last=library != "torch")
    build = {"torch": _torch, "optax": _optax, "keras": _keras}[library]
    return build(cell, partial(models.weights, shapes), models.gradients(shapes))


def _arguments(cell: Cell) -> dict[str, float]:
    """Stock's defaults, but with the terms that few people train without."""
    if cell.rule == "SGD":
        return {"momentum": 0.9}
    return {"weight_decay": 0.1} if cell.rule in ("AdamW", "Lamb", "Lion") else {}


def _torch(cell: Cell, weights: Callable, gradients: list) -> dict[str, Prepared]:
    """Stock runs in each of its ways, and the fastest counts."""
    import torch

    dtype = getattr(torch, cell.dtype)
    steps = [[torch.from_numpy(x).to(dtype) for x in grads] for grads in gradients]

    def built(kind: Any, params: list, **how: bool) -> Any:
        optimizer = kind(params, _LR, **arguments, **how)
        getattr(optimizer, "train", lambda: None)()  # Schedule-Free's starts in the other mode.
        return optimizer

    def run(kind: Any, **how: bool) -> Prepared:
        params = [torch.from_numpy(x).to(dtype).requires_grad_() for x in weights()]
        rise = 0 if cell.like == "prodigyopt" else 1 / 150  # It refuses a second lr.
        groups = [{"params": [x], "lr": _LR * (1 + at * rise)} for at, x in enumerate(params)]
        optimizer = built(kind, groups if cell.model == "groups" else params, **how)
        turns = cycle(steps)

        def prepare() -> Callable:
            for param, grad in zip(params, next(turns), strict=True):
                param.grad = grad.detach()  # A new tensor, as after `zero_grad()`.
            return optimizer.step

        return Prepared(prepare)

    def moves_every_weight(**how: bool) -> bool:
        """On a CPU, torch 2.13's fused SGD updates only the last few elements of 16 bits."""
        param = torch.zeros(32, 32, dtype=dtype)
        param.grad = torch.ones_like(param)
        built(stock, [param], **how).step()
        return bool(param.all())

    stock, arguments = resolve_name(cell.stock), _arguments(cell)
    ways = [{name: x} for name, x in [("fused", True), ("foreach", True), ("foreach", False)]]
    ways = [how for how in ways if how.keys() <= signature(stock).parameters.keys()] or [{}]
    ways = [how for how in ways if moves_every_weight(**how)]
    ours = partial(resolve_name(f"lion_torch.{cell.rule}"), like=cell.like)
    ours = resolve_name(f"lion_{cell.stock}") if cell.like == "torch" else ours
    return {OURS: run(ours)} | {f"stock {how}": run(stock, **how) for how in ways}


def _optax(cell: Cell, weights: Callable, gradients: list) -> dict[str, Prepared]:
    """One `jit`, with parameters and state donated. Stock's `apply_updates` follows, as in flax."""
    import jax.numpy as jnp
    import optax

    import lion_jax
    import lion_jax.optax

    def tree(arrays: list) -> dict[str, Any]:
        return {f"w{at:04}": jnp.array(x.astype(cell.dtype)) for at, x in enumerate(arrays)}

    steps = [tree(grads) for grads in gradients]

    def run(module: Any, in_place: bool = False) -> Prepared:
        factory = resolve_name(cell.stock.replace("optax", module.__name__, 1))
        params = tree(weights())
        optimizer = factory(_LR, **_arguments(cell))
        if cell.model == "groups":
            lrs = {name: _LR * (1 + at / 150) for at, name in enumerate(params)}
            each = {name: factory(lr, **_arguments(cell)) for name, lr in lrs.items()}
            optimizer = module.partition(each, {name: name for name in params})
        if cell.interface == "jax-chain":
            optimizer = module.chain(module.clip_by_global_norm(1.0), optimizer)

        def step(params: Any, state: Any, grads: Any) -> Any:
            if in_place:
                return lion_jax.step(optimizer, grads, state, params)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        # optax's Prodigy keeps what it is given, and a buffer cannot be donated twice.
        return _donating(step, (params, optimizer.init(tree(weights()))), steps)

    return {OURS: run(lion_jax.optax, cell.interface == "jax-step"), "stock": run(optax)}


def _donating(step: Callable, carried: tuple, gradients: list) -> Prepared:
    import jax

    compiled, turns = jax.jit(step, donate_argnums=(0, 1)), cycle(gradients)
    held = list(jax.block_until_ready(carried))

    def take(grads: Any) -> None:
        held[:] = jax.block_until_ready(compiled(*held, grads))

    return Prepared(lambda: partial(take, next(turns)))


def _keras(cell: Cell, weights: Callable, gradients: list) -> dict[str, Prepared]:
    """`apply`, called as `fit` calls it on that backend."""
    import keras

    import lion_tf.optimizers

    convert = partial(keras.ops.convert_to_tensor, dtype=cell.dtype)
    steps = [[convert(x) for x in grads] for grads in gradients]

    def run(module: Any) -> Prepared:
        variables = [keras.Variable(convert(x), dtype=cell.dtype) for x in weights()]
        arguments = {"weight_decay": 0.1} if cell.model == "groups" else {}
        optimizer = getattr(module, cell.stock.rpartition(".")[2])(
            _LR, **arguments | _arguments(cell)
        )
        if cell.model == "groups":
            optimizer.exclude_from_weight_decay(var_list=variables[1::2])
        optimizer.build(variables)
        if cell.interface == "keras-jax":
            held = [[x.value.copy() for x in each] for each in (variables, optimizer.variables)]
            return _donating(
                lambda params, state, grads: optimizer.stateless_apply(state, grads, params),
                tuple(held),
                steps,
            )
        apply, turns = (lambda grads: optimizer.apply(grads, variables)), cycle(steps)
        if cell.interface != "keras-torch":
            import tensorflow as tf

            apply = tf.function(apply, jit_compile=cell.interface == "keras-xla")
        return Prepared(lambda: partial(apply, next(turns)))

    return {OURS: run(lion_tf.optimizers), "stock": run(keras.optimizers)}
