"""Rounding to 16 bits adds to a float's bits, which could make a number of a NaN.

The CPU kernel leaves out its guard against that where all operands are of one 16-bit dtype.
"""

import numpy as np
import pytest
import torch

import lion_core

from .support import Twin, arrays, to_torch

_LONG = [0x7F800001, 0x7F80FFFF, 0x7FBFFFFF, 0x7FC00000, 0x7FFF8000, 0x7FFFE001, 0x7FFFFFFF]
SHAPES = {"weight": (2051,)}  # Every NaN of float16, and elements for the loop of one lane.


def nans(dtype):
    """Every one of a 16-bit dtype. Of float32, those whose rounding carries or drops all."""
    if dtype.itemsize == 2:
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        found = every[to_torch(every).isnan().numpy()]
    else:
        found = np.array(_LONG + [x | 2**31 for x in _LONG], np.uint32).view(dtype)
    return np.resize(found, SHAPES["weight"])


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [lion_core.SGD, lion_core.Lion, lion_core.RMSprop, lion_core.Lamb])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "slot_dtype"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "float32"),
        ("bfloat16", "float32", "bfloat16"),
        ("bfloat16", "bfloat16", "float16"),
        ("float16", "float16", "bfloat16"),
        ("float32", "float32", "bfloat16"),
    ],
)
@pytest.mark.parametrize(
    "storage",
    [{"kahan": False}, {"kahan": False, "rounding": "nearest"}, {"kahan": True}],
    ids=["stochastic", "nearest", "carry"],
)
def test_a_nan_with_any_payload_in_any_operand(kind, dtype, grad_dtype, slot_dtype, storage):
    momentum = {"momentum": 0.9} if kind is lion_core.SGD else {}
    rule = kind(lr=0.01, weight_decay=0.1, slot_dtype=slot_dtype, **momentum, **storage)
    for operand in ["param", "grad", *rule.slots]:
        twin = Twin(rule, dtype, SHAPES, fused=True)
        twin.run()
        param, grads = twin.params["weight"], arrays(9, grad_dtype, SHAPES)
        param.grad, param.grad_dtype = None, None
        nests = {"param": twin.expected, "grad": grads, **twin.state.slots}
        if operand not in nests:
            continue
        values = nests[operand]["weight"] = nans(nests[operand]["weight"].dtype)
        if operand != "grad":
            tensor = param.data if operand == "param" else twin.optimizer.state[param][operand]
            tensor.copy_(to_torch(values))
        twin.feed(grads)
        twin.optimizer.step()
        twin.check()
        assert param.isnan().all()


@pytest.mark.parametrize("payload", [0x7F800001, 0x7FFFFFFF])
def test_a_nan_in_a_scalar_slot(payload):
    twin = Twin(lion_core.NAdam(slot_dtype="bfloat16", kahan=False), "bfloat16", SHAPES, fused=True)
    twin.run()
    twin.optimizer.state[param := twin.params["weight"]]["mu_product"].view(torch.int32).fill_(
        payload
    )
    twin.optimizer.step()
    assert param.isnan().all()
