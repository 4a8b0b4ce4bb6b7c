"""Optimizers whose formula is right, and which go wrong only in what training does to them."""

from functools import partial

import keras
import optax
import pytest
import torch

import lion_core
import lion_jax
import lion_torch
from conformance.tests import wrong
from lion_conformance import assert_conforms
from lion_conformance._harness.check.conforms import examine
from lion_core import SGD, Adam, AdamW, Lion


class Momentum(torch.optim.Optimizer):
    """SGD, with faults to switch on."""

    def __init__(self, params, lr, momentum, weight_decay, fault=None):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.fault, self.momentum, self.buffers = fault, momentum, {}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values() if self.fault == "loads in 16 bits" else ():
            state["buffer"] = state["buffer"].bfloat16().float()

    @torch.no_grad()
    def step(self):
        fault = self.fault
        for group in self.param_groups[: 1 if fault == "steps one group" else None]:
            lr = self.param_groups[0 if fault == "first group's lr" else -1]["lr"]
            lr = lr if fault in ("first group's lr", "last group's lr") else group["lr"]
            momentum = self.momentum if fault == "default momentum" else group["momentum"]
            decay = 0 if fault == "ignores decay" else group["weight_decay"]
            for p in group["params"][: 320 if fault == "one batch of tensors" else None]:
                if p.grad is None and fault == "stops at None":
                    break
                if p.grad is None and fault == "forgets while None" and self.state[p]:
                    self.state[p]["buffer"] *= momentum
                if p.grad is None and fault != "None as zeros":
                    continue
                grad = (0 if p.grad is None else p.grad) + decay * p
                state = self.buffers.setdefault(p, {}) if fault == "hidden state" else self.state[p]
                buffer = state["buffer"] = momentum * state.get("buffer", 0) + grad
                if fault == "16 bits if large" and p.numel() > 4096:
                    state["buffer"] = buffer.bfloat16().float()
                if fault == "skips the last chunk" and p.numel() > 2**16:
                    buffer = buffer.clone()
                    buffer.view(-1)[p.numel() // 2**16 * 2**16 :] = 0
                if fault in ("reshape", "view"):
                    getattr(p, fault)(-1).sub_(lr * buffer.reshape(-1))
                else:
                    p.sub_(lr * buffer)


RULE = SGD(momentum=0.9)


def failures(target, rule):
    return {x.vector: x.hint for x in examine(target, rule, False, ())._failures}


def test_a_correct_optimizer_meets_every_situation():
    names = [x.vector for x in assert_conforms(Momentum, RULE)._outcomes if x.passed]
    assert names[-7:] == [
        *("weight-decay", "large-tensor", "strided", "many-tensors"),
        *("missing-gradients", "groups", "save-and-load"),
    ]


@pytest.mark.parametrize(
    ("fault", "vector", "hint"),
    [
        ("ignores decay", "weight-decay", "without decay"),
        ("16 bits if large", "large-tensor", "on a small part"),
        ("skips the last chunk", "large-tensor", "on a small part"),
        ("reshape", "strided", "on contiguous tensors"),
        ("view", "strided", "on contiguous tensors"),
        ("one batch of tensors", "many-tensors", "with only two"),
        ("stops at None", "missing-gradients", "every tensor has a gradient"),
        ("forgets while None", "missing-gradients", "every tensor has a gradient"),
        ("steps one group", "groups", "in a single group"),
        ("first group's lr", "groups", "in a single group"),
        ("last group's lr", "groups", "in a single group"),
        ("default momentum", "groups", "in a single group"),
        ("hidden state", "save-and-load", "without saving"),
        ("loads in 16 bits", "save-and-load", "without saving"),
        ("None as zeros", "missing-gradients", "every tensor has a gradient"),
    ],
)
def test_a_fault_fails_its_own_situation_alone(fault, vector, hint):
    found = failures(partial(Momentum, fault=fault), RULE)
    assert list(found) == [vector]
    assert hint in found[vector]


@pytest.mark.usefixtures("small_large_tensor")
def test_in_torch_each_tensor_counts_its_own_steps():
    class Shared(torch.optim.Adam):
        def step(self):
            super().step()
            for p in self.param_groups[0]["params"]:
                if p.grad is None and self.state[p]:
                    self.state[p]["step"] += 1

    assert list(failures(Shared, Adam(like="torch"))) == ["missing-gradients"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "refused"), [("Muon", "odd-shapes"), ("Adafactor", "empty-tensor")]
)
def test_rules_that_read_shapes_meet_every_situation(name, refused):
    kind = getattr(lion_core, name)
    stock = getattr(torch.optim, name)
    assert "groups" in str(assert_conforms(stock, kind(like="torch"), known_failures=[refused]))
    assert assert_conforms(getattr(lion_torch, name), kind(), identical=True).identical
    assert assert_conforms(getattr(lion_jax, name.lower()), kind(), identical=True).identical


@pytest.mark.usefixtures("small_large_tensor")
def test_a_function_that_makes_its_own_groups_is_not_given_any():
    def build(params):
        return torch.optim.SGD([p for p in params if p.requires_grad], 0.01)

    assert "groups" not in str(assert_conforms(build, SGD()))


@pytest.mark.slow
def test_state_that_optax_or_keras_would_not_save():
    def counting(learning_rate):
        steps = []

        def update(grads, state, params):
            first, steps[:] = not steps, [1]
            late = state > 0
            return {n: -learning_rate * g * (1 + first * late) for n, g in grads.items()}, state + 1

        return optax.GradientTransformation(lambda params: 0, update)

    class Counting(keras.optimizers.SGD):
        calls = 0

        def update_step(self, gradient, variable, learning_rate):
            self.calls += 1
            resumed = self.calls == 1 and int(self.iterations) > 0
            super().update_step(gradient * (1 + resumed), variable, learning_rate)

    assert list(failures(lambda: counting(0.01), SGD())) == ["save-and-load"]
    assert list(failures(Counting, SGD())) == ["save-and-load"]


@pytest.mark.usefixtures("small_large_tensor")
def test_the_option_under_which_all_agrees_is_the_only_hint():
    hints = failures(torch.optim.AdamW, Adam())
    assert hints == {"weight-decay": "Every vector agrees with a rule that has decay='decoupled'"}
    hints = failures(torch.optim.AdamW, AdamW(like="keras")).values()
    assert [hint.rpartition(" ")[2] for hint in hints if hint] == ["bias_correction='moments'"]


@pytest.mark.usefixtures("small_large_tensor")
def test_a_wrong_formula_gets_no_hint_about_each_vector_that_it_fails():
    hints = failures(partial(wrong.lion, fault="swapped betas"), Lion())
    assert len(hints) > 5
    assert not any(hints.values())
    assert "exactly 0" in failures(partial(wrong.lion, fault="sign of zero"), Lion())["zeros"]
