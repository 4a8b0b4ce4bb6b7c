"""An audit over several ranks: where ZeRO keeps a tensor, replicas, and one verdict for all."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lion_engines.torch.sharding import placement
from lion_porting.audit import Verdict
from lion_porting.replay import sample

from .declared import Place


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def outer_and_inner(optimizer: Any, model: Any) -> tuple[Any, Any]:
    """DeepSpeed's optimizer and the torch optimizer that it calls, or else the argument twice."""
    for outer in (optimizer, getattr(model, "optimizer", None)):
        inner = getattr(outer, "optimizer", None)
        is_zero = type(outer).__module__.startswith("deepspeed") and isinstance(inner, Optimizer)
        if is_zero and optimizer in (outer, inner):
            return outer, inner
    return optimizer, optimizer


def zero_place(outer: Any, param: Any) -> tuple[bool, Place | None]:
    """Whether ZeRO trains the parameter, and this rank's stretch of its master weights."""
    if hasattr(param, "ds_id") and hasattr(outer, "grad_position"):  # Stage 3.
        if (position := outer.grad_position.get(outer.get_param_id(param))) is None:
            return False, None
        number, start, size = position
        size = min(size, param.ds_numel - size * dist.get_rank(param.ds_process_group))  # Padding.
        flat = outer.fp32_partitioned_groups_flat[number]
        return True, Place(flat, slice(start, start + size)) if size > 0 else None
    if not hasattr(param, "_hp_mapping") or param._hp_mapping is None:
        return hasattr(param, "_hp_mapping"), None
    address, number = param._hp_mapping.hp_fragment_address, param._hp_mapping.param_group_index
    (flat,) = outer.optimizer.param_groups[number]["params"]
    return True, Place(flat, slice(address.start, address.start + address.numel))


def digest(param: Tensor) -> int | None:
    """Of a sample of this rank's part. None if that is empty."""
    size = (param.to_local() if hasattr(param, "to_local") else param).numel()
    return zlib.crc32(_sampled(param, size).tobytes()) if size else None


def is_varied(param: Tensor) -> bool:
    """Shards that start as one constant are equal too, so only such a tensor shows replicas."""
    values = _sampled(param, param.numel())
    return bool(np.any(values != values[:1]))


def _sampled(param: Tensor, size: int) -> np.ndarray:
    return Place(param).source(param)(sample(size))


def replica_set(model: Any, name: str, param: Tensor) -> list[Any] | None:
    """What is equal on the ranks that must hold equal values. None if nothing declares any."""
    if where := placement(param):
        mesh, placements = where
        own = zip(mesh.get_coordinate(), placements, strict=True)
        return [mesh.mesh.tolist(), [at for at, how in own if not how.is_replicate()]]
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        prefix = f"{path}.module." if path else "module."
        if isinstance(module, nn.parallel.DistributedDataParallel) and name.startswith(prefix):
            if name.removeprefix(prefix) in module.parameters_to_ignore:
                return [dist.get_rank()]
            return dist.get_process_group_ranks(module.process_group)
    return None


def merged(
    verdicts: Mapping[str, Verdict],
    digests: Mapping[str, Any],
    shared: Mapping[str, float],
    device: torch.device,
) -> dict[str, Verdict]:
    """All ranks' verdicts, and what their `[replica_set, is_varied, first, last digest]` show.

    Args:
        shared: The shared slots of this rank's flat pieces, on which all ranks must agree.
    """
    own = {name: asdict(verdict) for name, verdict in verdicts.items()}
    found: dict[str, Verdict] = {}
    copies: dict[str, dict[str, list[Any]]] = {}
    gathered = _all_gathered([own, digests, shared], device)
    for theirs, its_digests, _ in gathered:
        for name, fields in theirs.items():
            other = Verdict(**fields)
            kept = found.setdefault(name, other)
            if other.faults and not kept.faults:
                found[name] = other
            elif not kept.faults:
                kept.unjudged = list(dict.fromkeys(kept.unjudged + other.unjudged))
        for name, (peers, *rest) in its_digests.items():
            copies.setdefault(name, {}).setdefault(json.dumps(peers), []).append(rest)
    for name, sets in copies.items():
        for peers, held in sets.items():
            varied, firsts, lasts = zip(*held, strict=True)
            if len(set(lasts)) == 1 or name not in found:
                continue
            if peers != "null" or (all(varied) and len(set(firsts)) == 1):
                found[name].faults.append("its replicas have drifted apart: ranks disagree on it")
            else:
                found[name].unjudged.append("ranks differ in it, as shards or drifted replicas do")
            break
    pairs = {(slot, repr(x)) for _, _, its in gathered for slot, x in its.items()}
    for slot in sorted(slot for slot, n in Counter(slot for slot, _ in pairs).items() if n > 1)[:1]:
        for verdict in found.values():
            verdict.faults.append(f"ranks disagree on its shared {slot!r}: each has its own")
    return found


def _all_gathered(value: Any, device: torch.device) -> list[Any]:
    """As JSON, since `all_gather_object` unpickles."""
    if "gloo" in dist.get_backend():
        device = torch.device("cpu")
    text = json.dumps(value).encode()
    dist.all_reduce(size := torch.tensor(len(text), device=device), dist.ReduceOp.MAX)
    own = torch.frombuffer(bytearray(text.ljust(int(size))), dtype=torch.uint8).to(device)
    dist.all_gather(found := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
    return [json.loads(x.numpy(force=True).tobytes()) for x in found]
