"""Stepping only the rows that a sparse gradient has, where the dense step would change no other."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._backend import SCALARS, KernelSchedule, Layout, Shard
from lion_core._frontend import is_row_local
from lion_core._util.dtypes import name_of

from . import capture
from .memory import as_rows, size_in_reals
from .plan import Batch, Selected
from .runners.addresses import check_storage, has_memory
from .runners.choice import runner_for
from .runners.runner import Inputs, Part
from .step import Work


def steps_by_rows(rule: Rule, param: Tensor, grad: Tensor) -> bool:
    if not (grad.is_sparse and grad.sparse_dim() and has_memory(param) and param.numel()):
        return False
    return not param.is_meta and is_row_local(rule, name_of(param.dtype))


class RowWork(Work):
    """For a batch of one table. The CPU kernel steps its rows in place, and the others a copy."""

    def __init__(self, batch: Batch, selected: Selected, inputs: Inputs) -> None:
        capture.refuse_capture("with dense gradients")
        self.kind, self.batch, (self._written, (grad,)) = batch.kind, batch, selected
        self._indices, self._values, self._shape = grad._indices(), grad._values(), grad.shape
        self._what, self._step = f"the gradient of {batch.path!r}", None
        check_storage(self._what, self._indices)
        check_storage(self._what, self._values)
        in_place = self.kind.mode == "fused" and all(map(_is_flat, self._written))
        if not (in_place and grad.sparse_dim() == 1 and _is_flat(self._values)):
            self._merge()
        if in_place:
            ids, table = self._indices.contiguous(), self._written[0]
            addresses = tuple(zip(batch.names, map(Tensor.data_ptr, self._written), strict=True))
            rows = _rows(self.kind.schedule, self._shape[0], size_in_reals(table), addresses)
            self._step = rows.prepare(ids.numel(), ids.data_ptr())
            self._check_range(self._step)
        self.start(inputs)

    def update(self) -> Iterator[list[Part]]:
        if self._step:
            self._step(self._values.data_ptr(), self.values[SCALARS].buffer_info()[0])
            torch.autograd.graph.increment_version(self._written)
            return
        copies = [tensor.index_select(0, self._indices).contiguous() for tensor in self._written]
        operands = {name: [x] for name, x in zip(self.batch.names, copies, strict=True)}
        rows, _ = as_rows(operands | {"grad": [self._values]}, row_major=True)
        layout = Layout(self.kind.schedule, [Shard.whole((size_in_reals(self._values),))])
        yield from runner_for(self.kind.mode, layout, self.kind.device).run(rows, self.values)
        for tensor, copy in zip(self._written, copies, strict=True):
            tensor.index_copy_(0, self._indices, copy)

    def _merge(self) -> None:
        """Keep each row that the gradient has once, and those rows of its dense form."""
        indices, values, (height, *rest) = self._indices, self._values.detach(), self._shape
        rows, places = indices[0].unique(return_inverse=True)
        bounds = torch.tensor([height, *rest][: len(indices)], device=indices.device)[:, None]
        self._check_range(bool(((indices >= 0) & (indices < bounds)).all()))
        places, shape = torch.cat([places[None], indices[1:]]), (len(rows), *rest)
        self._indices = rows
        self._values = torch.sparse_coo_tensor(
            places, values, shape, device=values.device, check_invariants=False
        ).to_dense()

    def _check_range(self, is_within: Any) -> None:
        if not is_within:
            raise ValueError(f"{self._what} has an index outside of {tuple(self._shape)}")


@lru_cache(maxsize=256)
def _rows(schedule: KernelSchedule, height: int, size: int, addresses: Any) -> Any:
    from lion_core._backends.cpu import Rows

    return Rows(Layout(schedule, [Shard.whole((size // height,))]), height, dict(addresses))


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
