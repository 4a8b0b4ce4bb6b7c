"""What a module's layers say of each parameter, for `Partition.muon()`."""

from torch import nn

from lion_core._frontend import HEADS, PIXEL_CHANNELS, Weight

_TABLES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LISTS = (nn.ModuleList, nn.Sequential)


def weights_of(model: nn.Module) -> dict[str, Weight]:
    """By the names of `named_parameters`."""
    if lazy := [name for name, x in model.named_parameters() if nn.parameter.is_lazy(x)]:
        raise ValueError(f"{lazy[0]!r} has no shape yet: run the model once first")
    outer = [layer for layer in model.modules() if _is_outer(layer)] + _heads(model)
    apart = {id(param) for layer in outer for param in layer.parameters()}
    names: dict[int, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(param), []).append(name)
    found = {}
    for name, param in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0].partition(".parametrizations")[0])
        axes, aliases = _axes(layer, param.ndim), tuple(names[id(param)][1:])
        found[name] = Weight(tuple(param.shape), id(param) not in apart, *axes, aliases)
    return found


def _is_outer(layer: nn.Module) -> bool:
    if isinstance(layer, _CONVOLUTIONS):
        return layer.in_channels <= PIXEL_CHANNELS
    return isinstance(layer, _TABLES) or type(layer).__name__.endswith("Norm")


def _axes(layer: nn.Module, rank: int) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """Those of the outputs, where they are not the usual ones, and those that count matrices."""
    if isinstance(layer, _TRANSPOSED) or (type(layer).__name__ == "Conv1D" and rank == 2):
        return (1,), None
    if rank == 3 and isinstance(layer, (*_CONVOLUTIONS, nn.Bilinear)):
        return (0,), None
    if rank == 3 and getattr(layer, "is_transposed", False):  # Some of transformers' experts.
        return (2,), (0,)
    return None, None


def _heads(model: nn.Module) -> list[nn.Module]:
    """Those that transformers or their names tell, or else the last layer, if it is in no block."""
    found = [layer for name, layer in model.named_modules() if name.split(".")[-1] in HEADS]
    for layer in model.modules():
        if callable(ask := getattr(layer, "get_output_embeddings", None)):
            found += [head] if isinstance(head := ask(), nn.Module) else []
    if found or sum(param.ndim > 1 for param in model.parameters()) < 2:
        return found
    layer = model
    while inner := _with_matrices(layer):
        is_block = _with_matrices(inner[-1]) and not isinstance(inner[-1], nn.Sequential)
        is_repeated = sum(type(x) is type(inner[-1]) for x in inner) > 1
        if _with_matrices(inner[-1]) and isinstance(layer, _LISTS) and (is_block or is_repeated):
            return []
        layer = inner[-1]
    return [layer] if isinstance(layer, (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)) else []


def _with_matrices(layer: nn.Module) -> list[nn.Module]:
    return [x for x in layer.children() if any(param.ndim > 1 for param in x.parameters())]
