"""Several rules over one model, as one optimizer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, NoReturn, Self

import numpy as np

from ._define.settings import NonNegative
from ._define.slot import Slot
from ._no_decay import exclusions
from ._rule import Rule
from ._rules import AdamW, Muon
from ._util.checks import (
    DEFAULT,
    Optional,
    Several,
    brief,
    checked,
    live,
    refuse_unknown,
    regular_expression,
    whole_number,
)
from ._util.lists import listed

#: The settings that a partition hands to each of its parts.
_SHARED = "maximize schedule clip clip_eps no_decay slot_dtype kahan rounding".split()  # noqa: SIM905


@dataclass(frozen=True)
class Part:
    """A rule, and the tensors that it claims in a `Partition`: those that meet every condition.

    Args:
        rule: Any rule but a partition.
        names: Regular expressions, one of which must be found in the tensor's path.
        min_rank: The fewest axes that the tensor may have.
        max_rank: The most: 1 for biases and norm scales.
    """

    rule: Rule
    names: Sequence[str] = ()
    _: KW_ONLY
    min_rank: int | None = None
    max_rank: int | None = None
    #: As in `NoDecay`.
    _origin: ClassVar[Any] = None

    def __post_init__(self) -> None:
        if isinstance(self.rule, Mapping):
            object.__setattr__(self, "rule", Rule._from_dict(self.rule))
        if not isinstance(self.rule, Rule) or isinstance(self.rule, Partition):
            raise TypeError(f"a part needs a rule such as AdamW(), got {self.rule!r}")
        if isinstance(self.names, str):
            object.__setattr__(self, "names", (self.names,))
        rank = Optional(whole_number)
        checked(self, "part", names=Several(regular_expression), min_rank=rank, max_rank=rank)

    def __repr__(self) -> str:
        return brief(self)

    def _claims(self, path: str | None, rank: int) -> bool:
        if self.names and path is None:
            raise ValueError("a Partition matches names, but the parameters have none: name them")
        if rank < (self.min_rank or 0) or (self.max_rank is not None and rank > self.max_rank):
            return False
        return not self.names or any(re.search(name, path or "") for name in self.names)


@dataclass(frozen=True, repr=False)
class _Chosen(Part):
    """The only part of one tensor's partition. Its hyperparameters keep their `number`."""

    number: int = field(default=0, kw_only=True)


def _part(name: str, value: Any) -> Part:
    if isinstance(value, Mapping):
        refuse_unknown(name, value, [each.name for each in fields(Part)])
        given: dict[str, Any] = {"rule": None, **value}
        return Part(**given)
    return value if isinstance(value, Part) else Part(value)


class Partition(Rule, name="Partition"):
    """Gives each tensor the rule of the first part that claims it. It is itself a rule.

    >>> from lion_core import SGD, AdamW, Clip
    >>> rule = Partition([Part(SGD(), "embed"), AdamW()], clip=Clip(global_norm=1.0))

    There is one count, one global norm and one snapshot. A tensor that no part claims is an error,
    and so is a pattern that matches no tensor.

    Args:
        parts: Each a `Part`, or a rule that takes all the tensors that are left.
        lr: The first part's lr, and by default that part's own. The others keep their ratio to it.
        reference_lr: The `lr` at which each part has its own: by default the first that is not 0.

    `schedule`, `clip`, `clip_eps`, `no_decay`, `slot_dtype`, `kahan`, `rounding` and `maximize`
    hold for all parts. Give each to the partition or to parts, not to both.
    """

    parts: Annotated[Any, Several(_part)] = ()
    _: KW_ONLY
    lr: float = 1.0
    reference_lr: NonNegative | None = None

    @classmethod
    def muon(
        cls,
        names: Sequence[str] = (),
        muon: Rule | None = None,
        others: Rule | None = None,
        *,
        split: Mapping[str, int | Sequence[int]] | None = None,
        **settings: Any,
    ) -> Self:
        """Muon for hidden matrices, and AdamW for vectors and for the tensors that are named.

        In torch and Keras, `from_rule` can take the model. It then finds the embeddings, the head
        and each layer's axes by itself.

        Given the model, AdamW takes these tensors, and any that is tied to one of them:

        - Biases, and the weights of embeddings, normalisations, and convolutions with at most 4
          input channels.
        - Any with "embed" or "pos" in its own or its layer's name.
        - The head's. That is `get_output_embeddings()`, or a layer named `lm_head`, `head`,
          `classifier`, `score`, `logits` or `qa_outputs`, or else the last layer if it is in no
          block.

        Muon takes linear layers, convolutions, GPT-2's `Conv1D`, Keras's `EinsumDense` and LoRA's
        factors, each along its outputs. Any other tensor with three axes is a stack of matrices, as
        experts are.

        Without the model, the outputs are a tensor's first axis in torch, and its last in JAX and
        Keras. Three axes are then a stack if the first is the shortest. Muon's `out_axes` and
        `batch_axes` say otherwise.

        Args:
            names: Patterns for the embeddings and the heads, such as `["embed", "lm_head"]`.
            muon: By default with the scale at which AdamW's lr suits it too.
            others: By default `AdamW()`.
            split: For patterns of fused matrices, their `split`, such as `{"gate_up_proj": 2}`.
            settings: The partition's own.
        """
        others, muon = others or AdamW(), muon or Muon(adjust_lr_fn="match_rms_adamw")
        muon = muon.replace(infer_axes=True) if isinstance(muon, Muon) else muon
        if not isinstance(split or {}, Mapping) or (split and not isinstance(muon, Muon)):
            raise TypeError(f'split must be a dict such as {{"qkv": 3}}, for a Muon, got {split!r}')
        named = [Part(others, names)] if names else []
        fused = [Part(muon.replace(split=x), name, min_rank=2) for name, x in (split or {}).items()]
        return cls([*named, *fused, Part(muon, min_rank=2), others], **settings)

    def __post_init__(self) -> None:
        has_lr = self.lr is not DEFAULT
        super().__post_init__()
        if self.reference_lr is None:
            object.__setattr__(self, "reference_lr", self._first_lr)
        if not has_lr:
            object.__setattr__(self, "lr", self.reference_lr)
        if not self.reference_lr and self._first_lr:
            raise ValueError("reference_lr must be above 0, unless every part has an lr of 0")
        if self.weight_decay or self.decay != "decoupled":
            raise ValueError("a Partition has no weight decay of its own: give it to the parts")
        for at, part in enumerate(self.parts[:-1]):
            if part == Part(part.rule):
                raise ValueError(f"parts[{at}] claims every tensor, so it must come last")
        if len({rule.clip for rule in self._rules if rule.clip and rule.clip.global_norm}) > 1:
            raise ValueError("the parts have different global norms: give one to the Partition")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).update(self._migrated(state).__getstate__())

    def update(self, *args: Any) -> NoReturn:
        raise TypeError("a Partition has no formula of its own: it needs parts")

    @property
    def slots(self) -> dict[str, Slot]:
        return {name: slot for part in self.parts for name, slot in part.rule.slots.items()}

    def excluded_from_decay(self) -> Self:
        return self._with_rules([part.rule.excluded_from_decay() for part in self.parts])

    @classmethod
    def _implied(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Without a `reference_lr`, the lr was a factor."""
        return super()._implied(saved) | {"reference_lr": 1.0}

    def _migrated(self, saved: Mapping[str, Any]) -> Self:
        return self if "reference_lr" in saved or self.lr != 1 else self._with_real_lr()

    def _with_real_lr(self) -> Self:
        """With the first part's lr as its `lr`, whatever the `reference_lr` was."""
        return self.replace(lr=self._lr_of(self._first_lr), reference_lr=None)

    def _lr_of(self, own: float, work: str = "float64") -> float:
        """The lr at which a part steps, from its rule's. `tracing` has this for a live lr.

        It is the shortest number that rounds to what a step in that precision computes.
        """
        lr, unit, its = np.array([self.lr, self.reference_lr, own], work)
        if its == unit or self.lr == self.reference_lr:
            return self.lr if its == unit else own
        scaled: float = live(float(str(lr / (unit or 1) * its)))
        return scaled

    @property
    def _first_lr(self) -> float:
        return next((part.rule.lr for part in self.parts if part.rule.lr), 0.0)

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments()
        if self.reference_lr == self._first_lr:
            del arguments["reference_lr"]
        return arguments

    def replace(self, **changes: Any) -> Self:
        if "weight_decay" not in changes:
            return super().replace(**changes)
        decay = changes.pop("weight_decay")
        rules = [part.rule.replace(weight_decay=decay) for part in self.parts]
        return self._with_rules(rules).replace(**changes)

    def _to_dict(self) -> dict[str, Any]:
        data = super()._to_dict()
        for part, entry in zip(self.parts, data["parts"], strict=True):
            entry["rule"] = part.rule._to_dict()
        return data

    def _for_model(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        if not any(part._origin for part in self.parts):
            return self
        parts = [x._origin.part(x.rule, shapes) if x._origin else x for x in self.parts]
        return self.replace(parts=parts)

    def _for_tensor(self, path: str | None, rank: int) -> Self:
        for part, rule, own in zip(self.parts, self._rules, self._narrowed, strict=True):
            if part._claims(path, rank):
                return own if rule._for_tensor(path, rank) is rule else own._undecayed
        tensor = "a tensor" if path is None else repr(path)
        raise ValueError(
            f"no part of the Partition claims {tensor}, of rank {rank}: "
            "end the parts with a rule for the rest"
        )

    def _check_patterns(self, paths: Sequence[str | None], ranks: Sequence[int]) -> None:
        for no_decay in {rule.no_decay for rule in self._rules}:
            exclusions(no_decay, paths, ranks)
        left = list(zip(paths, ranks, strict=True))
        for at, part in enumerate(self.parts if left else ()):
            rest = [tensor for tensor in left if not part._claims(*tensor)]
            for name in part.names:
                if not any(re.search(name, path or "") for path in paths):
                    shown = listed([path or "" for path in paths])
                    raise ValueError(f"the Partition's pattern {name!r} matches none of {shown}")
            if part.names and len(rest) == len(left):
                raise ValueError(
                    f"parts[{at}] gets no tensor: those that match {listed(part.names)} "
                    "have another rank, or belong to an earlier part"
                )
            left = rest

    def _swap(self, method: str = "evaluate") -> Self:
        return self._with_rules([part.rule._swap(method) for part in self.parts])

    def _alone(self) -> Rule:
        (rule,) = self._rules
        return rule.replace(lr=self._lr_of(rule.lr))

    @cached_property
    def _parts(self) -> dict[str, Rule]:
        return {f"part{n}_": rule for n, rule in zip(self._numbers, self._rules, strict=True)}

    @cached_property
    def _hypers(self) -> dict[str, float]:
        parts = self._parts.items()
        return {"lr": self.lr, "reference_lr": self.reference_lr or 0.0} | {
            pre + k: x for pre, rule in parts for k, x in rule._hypers.items()
        }

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        return Partition, *((prefix, rule._structure) for prefix, rule in self._parts.items())

    @cached_property
    def _selectors(self) -> Any:
        pairs = zip(self.parts, self._rules, strict=True)
        return [(part.names, part.min_rank, part.max_rank, rule.no_decay) for part, rule in pairs]

    @cached_property
    def _rules(self) -> list[Rule]:
        """The parts' rules, with the shared settings."""
        usual = self._defaults()
        shared = {name: x for name in _SHARED if (x := getattr(self, name)) != usual[name]}
        rules = []
        for at, part in enumerate(self.parts):
            for name in shared.keys() - {"clip_eps"}:
                if getattr(part.rule, name) not in (usual[name], shared[name]):
                    raise ValueError(f"the Partition and parts[{at}] both set {name}: keep one")
            rules.append(part.rule.replace(**shared | self._own_slots(part)))
        return rules

    @cached_property
    def _narrowed(self) -> list[Self]:
        """For each part, the partition of one of its tensors."""
        return [
            self.replace(parts=[_Chosen(part.rule, number=number)], **self._own_slots(part))
            for number, part in zip(self._numbers, self.parts, strict=True)
        ]

    @property
    def _numbers(self) -> list[int]:
        return [getattr(part, "number", at) for at, part in enumerate(self.parts)]

    def _own_slots(self, part: Part) -> dict[str, Any]:
        """A `slot_dtype` by slot, for a rule that has only some of those slots."""
        if not isinstance(self.slot_dtype, tuple):
            return {}
        return {"slot_dtype": [x for x in self.slot_dtype if x[0] in part.rule._all_slots]}

    def _with_rules(self, rules: Sequence[Rule]) -> Self:
        pairs = zip(self.parts, rules, strict=True)
        return self.replace(parts=[replace(part, rule=rule) for part, rule in pairs])
