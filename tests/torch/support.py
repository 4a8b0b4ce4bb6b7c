"""Running a torch optimizer beside the NumPy reference."""

import io
from functools import partial

import ml_dtypes
import numpy as np
import torch

import lion_core
import lion_torch
from lion_torch import optim
from tests.support.identical import assert_identical

MODES = {
    "per-tensor": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}
SHAPES = {"weight": (7, 5), "bias": (37,), "scalar": (), "empty": (0, 3)}
RECIPE = {
    "schedule": lion_core.Schedule("cosine", 9, warmup_steps=2, start=0.5),
    "clip": lion_core.Clip(global_norm=2.0),
    "no_decay": ["bias"],
}
LAMB = lion_core.Lamb(lr=0.01, weight_decay=0.1, **RECIPE)
ADAMW = lion_core.AdamW(lr=0.01)
RMSPROP = lion_core.RMSprop(momentum=0.9, centered=True, like="keras")
NADAM = lion_core.NAdam(weight_decay=0.1, decay="decoupled", no_decay=["bias"])
RULES = [
    lion_core.Lion(lr=0.01, weight_decay=0.1),
    lion_core.Lion(lr=0.01, weight_decay=0.1, caution=True, cautious_decay=True, maximize=True),
    LAMB,
    lion_core.SGD(lr=0.1),
    lion_core.SGD(0.1, 0.9, 0.1, 0.01, nesterov=True, clip=lion_core.Clip(norm=1.0)),
    lion_core.Yogi(),
    lion_core.Adagrad(lr_decay=0.1, clip=lion_core.Clip(value=0.5)),
    lion_core.Adam(amsgrad=True, slot_dtype={"exp_avg": "bfloat16"}),
    ADAMW,
    RMSPROP,
    NADAM,
]


def _on_matrices(kind):
    return lambda named: kind([(name, param) for name, param in named if param.ndim == 2])


#: From named parameters to an optimizer that flat pieces would make wrong, and what it needs.
NEED_WHOLE_TENSORS = {
    "Partition": (partial(lion_torch.from_rule, lion_core.Partition.muon(["^0"])), "name and axes"),
    "Muon": (_on_matrices(lion_torch.Muon), "name and axes"),
    "Adafactor": (optim.Adafactor, "name and axes"),
    "Lamb": (lion_torch.Lamb, "a norm or mean"),
    "caution": (partial(lion_torch.Lion, caution=True), "a norm or mean"),
    "rank": (partial(lion_torch.AdamW, no_decay=lion_core.NoDecay(max_rank=1)), "no_decay"),
    "name": (partial(optim.AdamW, no_decay=["bias"]), "no_decay"),
    "norm": (partial(lion_torch.SGD, clip=lion_core.Clip(norm=1.0)), "a norm or mean"),
    "global norm": (partial(optim.SGD, clip=RECIPE["clip"]), "the global norm"),
    "int8": (partial(lion_torch.AdamW, slot_dtype="int8"), "blocks"),
}


def rule_name(rule):
    return type(rule).__name__


def to_torch(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def to_numpy(tensor):
    tensor = getattr(tensor, "codes", tensor).detach().cpu().resolve_conj()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16).copy()
    return tensor.numpy().copy()


def arrays(seed, dtype="float32", shapes=SHAPES):
    """Seeded arrays by name. `dtype` may be a dict by name."""
    random = np.random.default_rng(seed)
    result = {}
    for name, shape in shapes.items():
        kind = dtype[name] if isinstance(dtype, dict) else dtype
        values = random.normal(size=shape)
        if kind.startswith("complex"):
            values = values + 1j * random.normal(size=shape)
        result[name] = np.asarray(values).astype(kind)
    return result


class Twin:
    """An optimizer and the reference, fed the same gradients."""

    def __init__(self, rule, dtype="float32", shapes=SHAPES, start=None, device="cpu", **mode):
        self.rule, self.dtype, self.shapes, self.device = rule, dtype, shapes, device
        self.expected = start or arrays(0, dtype, shapes)
        self.state = rule.init(self.expected)
        self.params = {
            name: torch.nn.Parameter(to_torch(array).to(device))
            for name, array in self.expected.items()
        }
        self.optimizer = lion_torch.from_rule(rule, self.params.items(), **mode)

    def feed(self, grads=None, lr=None):
        """Give the parameters gradients, and advance the reference alone."""
        grads = grads or arrays(self.state.count + 1, self.dtype, self.shapes)
        for name, grad in grads.items():
            self.params[name].grad = None if grad is None else to_torch(grad).to(self.device)
        self.expected, self.state = self.rule.step(self.expected, grads, self.state, lr)

    def scramble_small_slots(self):
        """Set them from outside, to values that differ by tensor and along their axes."""
        random = np.random.default_rng(0)
        for slot in (name for name, about in self.rule.slots.items() if about.axes is not None):
            for name, array in self.state.slots[slot].items():
                if array is None:
                    continue
                array[...] = random.uniform(0.1, 0.9, array.shape)
                self.optimizer.state[self.params[name]][slot] = to_torch(array).to(self.device)

    def run(self, steps=1):
        for _ in range(steps):
            self.feed()
            self.optimizer.step()
        self.check()

    def check(self):
        for slot in self.rule.slots.keys() & self.optimizer.param_groups[0].keys():
            if slot in self.state.slots:
                assert float(self.optimizer.param_groups[0][slot]) == self.state.slots[slot]
        for name, param in self.params.items():
            assert_identical(to_numpy(param), self.expected[name], name)
            for slot, nest in self.state.slots.items():
                if (
                    isinstance(nest, dict)
                    and nest[name] is not None
                    and param in self.optimizer.state
                ):
                    actual = to_numpy(self.optimizer.state[param][slot])
                    assert_identical(actual, nest[name], f"{slot} of {name}")


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def frozen(optimizer):
    """A comparable copy of all that a step or a load could change."""

    def plain(x):
        if isinstance(x, torch.Tensor):
            return (x.dtype, x.shape, to_numpy(x).tobytes())
        if isinstance(x, dict):
            return {key: plain(value) for key, value in x.items()}
        return [plain(value) for value in x] if isinstance(x, list) else x

    return plain([optimizer.param_groups, list(optimizer.state.values())])


def check_many_groups(kind, dtype=torch.float32, device="cpu", **arguments):
    """Groups with their own numbers and counts step as they would in an optimizer each."""
    torch.manual_seed(0)
    shapes = [(3, 5), (40,), (3, 5), (2, 7), (9,), (1,)]
    together = [torch.randn(x).to(device, dtype) for x in shapes]
    apart = [x.clone() for x in together]

    def groups(params):
        pairs = [params[:2], params[2:5], params[5:]]
        return [
            {"params": x, "lr": 0.1 / n, "weight_decay": 0.2 * n} for n, x in enumerate(pairs, 1)
        ]

    one = kind(groups(together), **arguments)
    several = [kind([group], **arguments) for group in groups(apart)]
    for step in range(3):
        for a, b in zip(together, apart, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in (one, *several):
            optimizer.step()
            for group in optimizer.param_groups:
                group["lr"] *= 0.9
        if not step:
            one.state[together[3]]["step"] += 5
            several[1].state[apart[3]]["step"] += 5
    torch.testing.assert_close(together, apart, rtol=0, atol=0)
