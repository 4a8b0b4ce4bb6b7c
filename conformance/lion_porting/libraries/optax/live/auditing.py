"""`audit`, for any optax transformation."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import io_callback

from lion_core import Rule
from lion_core._frontend import check_rule, resolve
from lion_jax._drop_in import states
from lion_jax._engine.arguments import ScalarOrSchedule
from lion_jax._engine.transformation import Transformation
from lion_jax._engine.trees import TREES, inexact_paths
from lion_porting.audit import UNGROUPED, ArrayAudit, Finding, Update, Verdict, can_thin, thinned

from .. import codec
from .state import LiveState, named, plain

_UNKNOWN = "an optax transformation declares no formula: pass expect="


class Audited(optax.GradientTransformationExtraArgs):
    """A transformation that audits its first steps. It prints as its `audit` does."""

    @property
    def audit(self) -> ArrayAudit:
        jax.effects_barrier()  # JAX runs ahead of Python.
        return self.init.__self__

    @property
    def faults(self) -> list[Finding]:
        return self.audit.faults

    @property
    def unjudged(self) -> list[Finding]:
        return self.audit.unjudged

    @property
    def passed(self) -> bool:
        return self.audit.passed

    def __str__(self) -> str:
        return str(self.audit)


def audit(
    optimizer: optax.GradientTransformation,
    expect: Rule | Mapping[Any, Rule] | None = None,
    steps: int = 5,
    *,
    learning_rate: ScalarOrSchedule | None = None,
    mask: Any = None,
) -> Audited:
    """The same transformation with the same state, which also audits its coming steps.

    Its `update` needs the parameters. A function that is traced after those steps is free of it.
    One that was traced during them keeps a call to the host, until its `clear_cache()`.

    Args:
        optimizer: The outermost transformation, whose updates go to `optax.apply_updates`.
        expect: The rule that the steps should follow, or one for each label of `optax.partition`
            that is not frozen. Only ours declare one.
        steps: The number of updates to watch.
        learning_rate: A number or an optax schedule, in place of `expect`'s lr.
        mask: As in optax, where `expect`'s weight decay applies.
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(f"optimizer must be an optax transformation, got {optimizer!r}")
    if expect is None and (learning_rate is not None or mask is not None):
        raise ValueError("learning_rate and mask add to a rule, so they need expect")
    auditor = _Auditor(optimizer, expect, steps, learning_rate, mask)
    return Audited(auditor.init, auditor.update)


class _Auditor(ArrayAudit):
    def __init__(self, optimizer: Any, expect: Any, steps: int, lr: Any, mask: Any) -> None:
        super().__init__(None, steps)
        self._inner = optax.with_extra_args_support(optimizer)
        owner = getattr(optimizer.update, "__self__", None)
        self._accumulator: Any = owner if isinstance(owner, optax.MultiSteps) else None
        ours = (
            getattr(self._accumulator._opt.update, "__self__", None) if self._accumulator else owner
        )
        self._live = {} if lr is None else {"lr": lr if callable(lr) else lambda count: lr}
        self._mask = mask
        self._rule: Any = None
        if isinstance(expect, Mapping) and expect:
            self._rule = {label: _like_optax(rule) for label, rule in expect.items()}
        elif expect is not None:
            self._rule, ahead = codec.looking_ahead(_like_optax(expect), lr)
            self._live |= ahead
        elif isinstance(ours, Transformation):
            self._rule, self._mask, self._live = ours.rule, ours.mask, dict(ours.live)
        self._calls, self._latest, self._void = 0, -1, ""
        self._previous: list[np.ndarray] | None = None

    def init(self, params: Any) -> Any:
        return self._inner.init(params)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        steps, new_state = self._inner.update(updates, state, params, **extra)
        if not self._closed:
            self._send(updates, state, params, steps, new_state)
        return steps, new_state

    def _send(self, grads: Any, state: Any, params: Any, steps: Any, new_state: Any) -> None:
        if params is None:
            raise ValueError("audit needs the parameters: call update(gradients, state, params)")
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError("audit cannot follow the copies of pmap or shard_map: use jax.jit")
        is_due: Any = True
        if self._accumulator:
            add = partial(self._accumulator._acc_update, n_acc=state.mini_step)
            grads = jax.tree.map(add, grads, state.acc_grads)
            is_due = new_state.gradient_step > state.gradient_step
            state, new_state = state.inner_opt_state, new_state.inner_opt_state
        parts = states.parts(state, self._rule)
        if any(part.accumulated for part in parts):
            raise ValueError("audit follows optax.MultiSteps only as the outermost transformation")

        rules = self._rule.values() if isinstance(self._rule, Mapping) else [self._rule or ""]
        is_thin, mask = all(map(can_thin, rules)), self._mask
        if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
            mask = mask(params)  # It may read shapes, which thinning changes.

        def thin(x: Any) -> Any:
            return thinned(x, _take) if is_thin and isinstance(x, jax.Array) else x

        arrays, names, moves = TREES.leaves(params), inexact_paths(params), TREES.leaves(steps)
        given = TREES.matching(arrays, grads, "the gradients")
        weights = {name: jnp.asarray(arrays[keys]) for keys, name in names.items()}
        grads = {name: given[keys] for keys, name in names.items() if given[keys] is not None}
        after = {name: thin(x) for name, x in weights.items()}
        for keys, name in names.items():
            if moves.get(keys) is not None:
                after[name] = optax.apply_updates(after[name], thin(moves[keys]))
        counts = jax.tree.leaves([getattr(p.state, p.count_field) for p in parts if p.count_field])
        new_parts = states.parts(new_state, self._rule)
        values = {
            "state": jax.tree.map(thin, state),
            "params": jax.tree.map(thin, params),
            "grads": jax.tree.map(thin, grads),
            "after": after,
            "carries": [jax.tree.map(thin, p.slots.get("carry")) for p in new_parts if p.is_ours],
            # The host cannot call JAX, and only it knows which count is the schedule's.
            "live": [(n, {k: at(n) for k, at in self._live.items()}) for n in counts or [0]],
            "injected": [getattr(part.state, "hyperparams", {}) for part in new_parts],
        }
        leaves, structure = jax.tree.flatten(values)
        sent = {at: x for at, x in enumerate(leaves) if isinstance(x, jax.Array)}
        kept = [None if at in sent else x for at, x in enumerate(leaves)]

        def receive(call: Any, got: dict[int, Any], norms: Any, finite: Any) -> None:
            found = [np.asarray(got[at]) if at in got else x for at, x in enumerate(kept)]
            whole = jax.tree.map(np.asarray, {"norms": norms, "finite": finite})
            self._receive(int(call), jax.tree.unflatten(structure, found) | whole, mask)

        def send() -> None:
            norms = {n: jnp.linalg.norm(abs(x).astype(float).ravel()) for n, x in grads.items()}
            finite = {name: jnp.isfinite(x).all() for name, x in weights.items()}
            jax.debug.callback(receive, call, sent, norms, finite)

        call = io_callback(self._next_call, jax.ShapeDtypeStruct((), np.int32))
        jax.lax.cond((call >= 0) & is_due, send, lambda: None)

    def _next_call(self) -> np.int32:
        self._calls += not self._closed
        return np.int32(-1 if self._closed else self._calls)

    def _receive(self, call: int, values: dict[str, Any], mask: Any) -> None:
        weights = {name: np.asarray(x) for name, (_, x) in named(values["params"]).items()}
        norm = math.hypot(*values["norms"].values())
        if self._closed or (not np.isfinite(norm) and all(values["finite"].values())):
            return  # A loss scaler skips this step. If none does, the next shows it.
        if call == self._latest:
            self._void = "vmap runs several copies of the update"
        elif self._previous and all(map(np.array_equal, self._previous, weights.values())):
            self._void = "the updates are not applied: audit the outermost transformation"
        moves = not all(np.array_equal(x, values["after"][n]) for n, x in weights.items())
        self._latest, self._previous = call, [x.copy() for x in weights.values()] if moves else None

        rules = self._rules(values, weights, mask)
        carries = {n: x for tree in values["carries"] for n, x in _by_path(tree).items()}
        updates = {}
        for name, (rule, *rest) in rules.items():
            seen = weights[name], values["grads"].get(name), values["after"][name]
            update = Update(*seen, bool(values["finite"][name]), rule, *rest)
            updates[name] = update._replace(carry_after=carries.get(name))
        self._add(updates, norm)

    def _rules(self, values: dict[str, Any], weights: dict[str, Any], mask: Any) -> dict[str, Any]:
        """Each tensor's rule, lr, earlier updates and slots."""
        if (rule := self._rule) is None:
            return dict.fromkeys(weights, (_UNKNOWN,))
        state, params = values["state"], values["params"]
        parts = states.parts(state, rule)
        count = codec.count_of([plain(part) for part in parts if part.is_known])
        live = dict(next((x for n, x in values["live"] if n == count), values["live"][0][1]))
        injected = [x["learning_rate"] for x in values["injected"] if "learning_rate" in x]
        lr = live.pop("lr", injected[0] if len(injected) == 1 else None)
        lr = None if lr is None else float(jax.tree.leaves(lr)[0])
        rule = codec.with_injected(rule, live) if live else rule
        index = self._seen if count is None else count

        with suppress(TypeError, ValueError):
            found = LiveState(state, params, rule, lr, mask).trained(count)[1]
            rules: dict[str, Any] = dict.fromkeys(weights, (UNGROUPED,))
            rules = {} if isinstance(rule, Mapping) else rules  # Other labels are frozen.
            for name, (own, step, _, slots) in found.items():
                own, arrays = own._alone(), {k: np.asarray(x) for k, x in slots.items()}
                rules[name] = own._at(index), own._next_lr(index), step, arrays
            return rules
        if isinstance(rule, Mapping):
            return dict.fromkeys(weights, ("the state does not fit the expected rules",))

        # The state is another rule's, so only a run that starts afresh can be shadowed.
        rule = rule if lr is None else rule.replace(lr=lr)
        decays = _by_path(jax.tree.broadcast(mask, params)) if mask is not None else {}
        undecayed = [not decays.get(name, True) for name in weights]
        owns = resolve(rule, [*weights], [x.shape for x in weights.values()], undecayed)
        is_fresh = count == 0 or not any(map(np.any, jax.tree.leaves(state)))
        return {
            name: (own._at(index), own._next_lr(index), index, {} if is_fresh else None)
            for name, own in zip(weights, (x._alone() for x in owns), strict=True)
        }

    def _judge(self) -> dict[str, Verdict]:
        if self._void:
            return {name: Verdict(unjudged=[self._void]) for name in self._tensors}
        return super()._judge()


def _like_optax(rule: Any) -> Rule:
    """With the label that lets it read optax's state. Its settings stay."""
    rule = check_rule(rule)
    return rule.replace(like="optax") if "optax" in rule.dialects and not rule._parts else rule


def _take(x: Any, places: np.ndarray) -> Any:
    """By each axis, since flattening a sharded array would gather it."""
    index = np.unravel_index(places, x.shape)
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):  # An explicit mesh must be told where the result lies.
        return x.at[index].get(out_sharding=sharding.update(spec=jax.sharding.PartitionSpec()))
    return x[index]


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = TREES.leaves(tree)
    return {path: leaves[k] for k, path in TREES.paths(tree).items() if leaves[k] is not None}
