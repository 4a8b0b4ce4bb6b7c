"""What the names and shapes of one model say of its layers, where values say nothing.

A layer's class decides, if it is known. Otherwise a `kernel` has its inputs first, and torch's
`weight` its outputs. GPT-2's `c_` layers come both ways, so for those, as for any other name,
biases decide.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from .known import Known
from .layouts import Shape
from .names import Words, split, words

#: What a layer is for, by a pattern for the end of its path.
_PURPOSES = {
    "query": r"\b(w|to_)?(q|query)(_proj|_lin|_dense)?",
    "key": r"\b(w|to_)?(k|key)(_proj|_lin|_dense)?",
    "value": r"\b(w|to_)?(v|value)(_proj|_lin|_dense)?",
    "qkv": r"\b(c_attn|in_proj)",
    "out": r"(att(entio)?n|mha)[\w.]*\.(c_proj|proj|w?o|(to_|attention_)?out(put)?)(_proj|_dense)?",
    "gate": r"\b(w1|(feedforward_)?gate(_proj|_dense)?)",
    "up": r"\b(w3|up(_proj)?|feedforward_intermediate_dense)",
    "shortcut": r"(shortcut|downsample)[\w.]*|(conv|norm|bn)_proj|block\d+\.0_(conv|bn)",
    "tokens": r"\b(wte|embed_tokens|(tok(en)?|word)_emb\w*)",
    "positions": r"\b(wpe|embed_positions|pos(ition(al)?)?_emb\w*)",
}
_TABLE = re.compile(r"(wte|wpe|(\b|_)emb(ed(dings?)?)?(_tokens|_positions)?)[.\d]*$")
_TRANSPOSED = re.compile(r"conv(\dd)?_?transpose|transposed?_?conv")
_MAYBE_TRANSPOSED = re.compile(r"transpose|deconv|tconv|convt|(\b|_)ups?(\b|_|\d|conv|sampl)")
#: By custom these names count layers as they run. That holds unless the model's code denies it.
_COUNTED = re.compile(r"(norm|ln|bn|conv|fc|linear|dense|layers?|blocks?|stage)_?\d+$")
QKV = ("query", "key", "value")
_HEADS = (*QKV, "out")


class Tensor(NamedTuple):
    """One tensor of a model.

    Attributes:
        layer: The words of its layer's name, or of its own if it is no weight or bias.
        kind: "bias", "vector", "table", "kernel" or "other".
        purpose: A key of `_PURPOSES`, or "".
        inputs_first: For a kernel, if that is known.
        output_axes: How many axes its outputs take: 2 if they are split by attention head.
        is_certain: Its layer's class is known.
        transposed: Whether it is a transposed convolution's. None if only a word hints at that.
        adjoint: As in `known.LAYOUTS`, should it be one's. None for flax's, which come both ways.
        unordered: The modules around it whose numbers may not be the order in which they run.
    """

    name: str
    shape: Shape
    layer: Words
    kind: str
    purpose: str
    inputs_first: bool | None = None
    output_axes: int = 1
    is_certain: bool = False
    transposed: bool | None = False
    adjoint: bool | None = False
    unordered: Words = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def outputs(self) -> int:
        """Of a kernel whose orientation is known, or a vector."""
        if self.kind != "kernel":
            return self.size
        if self.transposed and self.adjoint:
            return self.shape[-2 if self.inputs_first else 1]
        return math.prod(self.shape[-self.output_axes :]) if self.inputs_first else self.shape[0]

    @property
    def inputs(self) -> int:
        return self.size // max(self.outputs, 1)

    @property
    def is_convolution(self) -> bool:
        return self.kind == "kernel" and len(self.shape) > 2 and self.purpose not in _HEADS

    @property
    def comes_both_ways(self) -> bool:
        """So its name gives it no orientation: if it has one, that was shown."""
        return self.layer[-1:] in (("c_attn",), ("c_fc",), ("c_proj",))

    @property
    def channels(self) -> int:
        """The inputs at one position."""
        window = self.shape[:-2] if self.inputs_first else self.shape[2:]
        return self.inputs // max(math.prod(window), 1) if self.is_convolution else self.inputs

    @property
    def is_vector(self) -> bool:
        """A bias is one, even if it is split by attention head."""
        return self.kind in ("bias", "vector")


class Model(dict[str, Tensor]):
    def __init__(self, shapes: Mapping[str, Shape], known: Known = Known()) -> None:  # noqa: B008
        biases = {words(name)[:-1]: x for name, x in shapes.items() if words(name)[-1] == "bias"}
        super().__init__({name: _tensor(name, x, biases, known) for name, x in shapes.items()})
        kernels = [x for x in self.values() if x.kind == "kernel"]
        shown = {x.name: _shown_orientation(x, biases.get(x.layer)) for x in kernels}
        around: dict[tuple[Words, bool], set[bool]] = defaultdict(set)
        for tensor in kernels:
            if (own := shown[tensor.name]) is not None and len(tensor.shape) == 2:
                for key in _surroundings(tensor):
                    around[key].add(own)
        for tensor in kernels:
            if (own := shown[tensor.name]) is None:
                near = next(filter(None, map(around.get, _surroundings(tensor))), set())
                own = _orientation(tensor, near)
            tensor = tensor._replace(inputs_first=own)
            if tensor.is_convolution and not tensor.is_certain:
                tensor = _as_convolution(tensor, biases.get(tensor.layer), known.framework)
            self[tensor.name] = tensor

    @cached_property
    def adjoints(self) -> set[bool]:
        """The ways in which its transposed convolutions are known to be held."""
        return {x.adjoint for x in self.values() if x.transposed and x.adjoint is not None}

    def layers_of(self, names: Iterable[str]) -> list[Tensor]:
        """These tensors, and the others of their layers."""
        layers = {self[name].layer for name in names}
        return [tensor for tensor in self.values() if tensor.layer in layers]

    def may_follow_flatten(self, name: str) -> bool:
        """Whether a matrix could take a convolution's output at several positions."""
        tensor, channels = self[name], self._channels
        if len(tensor.shape) != 2 or tensor.kind == "table" or not channels:
            return False
        known = tensor.inputs_first is not None
        if known and (tensor.layer[:-1], tensor.inputs) in self._made_in_blocks:
            return False
        if known and tensor.inputs == channels[-1] == max(channels):  # It was pooled.
            return False
        lengths = [tensor.inputs] if known else tensor.shape
        return any(n > c and n % c == 0 for n in lengths for c in channels)

    def may_precede_unflatten(self, name: str) -> bool:
        """Whether its outputs could become a convolution's input at several positions."""
        tensor = self[name]
        layers = self._unflattened
        return tensor.layer in layers or (tensor.is_vector and tensor.size in layers.values())

    @cached_property
    def channels_last(self) -> bool | None:
        """As its first convolution has them."""
        return next((x.inputs_first for x in self.values() if x.is_convolution), None)

    @cached_property
    def _unflattened(self) -> dict[Words, int]:
        """The dense layers that could feed the next convolution, or the first transposed one."""
        kernels = [x for x in self.values() if x.kind == "kernel" and x.inputs_first is not None]
        decoder = [x for x in kernels if x.transposed][:1]
        found = {}
        for dense, after in zip(kernels, [*kernels[1:], None], strict=False):
            if len(dense.shape) != 2 or (after and after.channels == dense.outputs):
                continue
            widths = [x.channels for x in (after, *decoder) if x and x.is_convolution]
            if any(1 < n < dense.outputs and dense.outputs % n == 0 for n in widths):
                found[dense.layer] = dense.outputs
        return found

    @cached_property
    def _channels(self) -> list[int]:
        """The widths of the convolutions, with the last one's last."""
        kernels = (x for x in self.values() if len(x.shape) > 2 and x.purpose not in _HEADS)
        widths = [
            max(x.shape[0], x.shape[-1]) if x.inputs_first is None else x.outputs
            for x in kernels
            if x.kind != "table"
        ]
        return [width for width in reversed(dict.fromkeys(reversed(widths))) if width > 1]

    @cached_property
    def _made_in_blocks(self) -> set[tuple[Words, int]]:
        """In each numbered block, the widths that a dense layer expands to."""
        dense = (x for x in self.values() if len(x.shape) == 2 and x.inputs_first is not None)
        inside = (
            x for x in dense if any(map(str.isdecimal, x.layer[:-1])) and x.outputs > x.inputs
        )
        return {(x.layer[:-1], x.outputs) for x in inside}


def _tensor(name: str, shape: Shape, biases: Mapping[Words, Shape], known: Known) -> Tensor:
    *path, role = words(name)
    layer = tuple(path) if role in ("weight", "bias") else (*path, role)
    text, spelled = ".".join(layer), split(name)[-1]
    purpose = next((x for x, form in _PURPOSES.items() if re.search(f"({form})$", text)), "")
    rank = sum(n != 1 for n in shape)
    is_table = spelled.startswith("embedding") or (_TABLE.search(text) and layer not in biases)
    if role == "bias" or len(shape) < 2:
        kind = "bias" if role == "bias" else "vector"
    elif is_table and rank <= 2 and spelled not in ("kernel", "reverse_embeddings"):
        kind = "table"
    else:
        kind = "kernel" if role in ("weight", "reverse_embeddings") else "other"
    by_head = len(shape) == 3 and (purpose in QKV or len(biases.get(layer, ())) == 2)
    unordered = tuple(_unordered(name, known))
    tensor = Tensor(name, shape, layer, kind, purpose, None, 1 + by_head, unordered=unordered)
    if (held := known.layouts.get(name)) is None or len(shape) < 2:
        return tensor
    if held == "table":
        return tensor._replace(kind=held, is_certain=True)
    transposed = held in ("adjoint", "dilated")
    return tensor._replace(
        kind="kernel",
        inputs_first=spelled == "kernel" if transposed else held == "inputs_first",
        is_certain=True,
        transposed=transposed,
        adjoint=held == "adjoint",
    )


def _unordered(name: str, known: Known) -> Iterator[str]:
    """A number after a word is the user's own, but flax and Keras put theirs after a "_"."""
    own_number = r"[a-z]_?\d+$" if known.framework == "torch" else r"[a-z]\d+$"
    for module in re.finditer(r"[^./]+(?=[./])", name):
        text = module[0].lower()
        is_usual = not re.search(own_number, text) or bool(_COUNTED.search(text))
        if not known.in_turn.get(name[: module.end()], is_usual):
            yield text


def _as_convolution(tensor: Tensor, bias: Shape | None, framework: str) -> Tensor:
    """With what its name and its bias say of whether it is a transposed one, and of which kind."""
    inner, outer = tensor.shape[-2:] if tensor.inputs_first else tensor.shape[1::-1]
    outputs = math.prod(bias) if bias and inner != outer else None
    # A depthwise kernel of Keras's has the same shape, with an outer length of 1.
    is_adjoint = outputs == inner and outer != 1 and tensor.inputs_first is not None
    own = split(tensor.name)[-2:][0]
    hint = None if _MAYBE_TRANSPOSED.search(tensor.name.lower()) else False
    adjoint: bool | None = is_adjoint or framework != "jax"
    if framework != "keras" and tensor.inputs_first and not is_adjoint:
        adjoint = False if outputs == outer else None
    return tensor._replace(
        transposed=is_adjoint or bool(_TRANSPOSED.search(own)) or hint, adjoint=adjoint
    )


def _surroundings(tensor: Tensor) -> Iterator[tuple[Words, bool]]:
    """The modules that hold it, from the innermost."""
    return ((tensor.layer[:n], tensor.comes_both_ways) for n in reversed(range(len(tensor.layer))))


def _shown_orientation(tensor: Tensor, bias: Shape | None) -> bool | None:
    first, last = tensor.shape[0], tensor.shape[-1]
    if tensor.is_certain:
        return tensor.inputs_first
    if len(tensor.shape) != 2 or first == last:
        return None
    if bias is not None and math.prod(bias) in (first, last):
        return math.prod(bias) == last
    return first < last if tensor.layer[-1:] in (("c_attn",), ("c_fc",)) else None


def _orientation(tensor: Tensor, near: set[bool]) -> bool | None:
    """From its name, and from what the nearest layers show. They must not disagree."""
    spelled = split(tensor.name)[-1]
    usual = {True} if spelled in ("kernel", "reverse_embeddings") else set()
    if spelled == "weight" and "/" not in tensor.name:
        usual = {False}
    if len(tensor.shape) > 2 or tensor.comes_both_ways:
        usual, near = (usual, set()) if len(tensor.shape) > 2 else (set(), near)
    return next(iter(usual | near)) if len(usual | near) == 1 else None
