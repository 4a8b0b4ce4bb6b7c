"""A `.keras` file. No layer is built: only the optimizer is, over tiny variables."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lion_core._compile.schedule import factor_at
from lion_core._util.extras import require
from lion_core._util.lazy import Stored

from ..libraries.keras import codec
from ..snapshot import Run
from . import keras_layers, positions
from .files import Archive, Span, Window, read_json
from .given import Given
from .keras_layers import Variable

WEIGHTS = "model.weights.h5"

_Variables = Mapping[str, Variable]


def read(path: Path, given: Given) -> Run:
    require("Converting a Keras model", "tensorflow", "keras", "h5py")
    import h5py

    entry = (lambda x: Span.of(path / x)) if path.is_dir() else Archive(Span.of(path)).checked
    config, root = read_json(entry("config.json")), h5py.File(Window(entry(WEIGHTS)), "r")
    about = (config.get("compile_config") or {}).get("optimizer")
    group = keras_layers.children(root).get("optimizer")
    if not isinstance(about, dict) or group is None:
        raise ValueError("it holds no optimizer: the model was not compiled")
    about = about["config"].get("inner_optimizer", about)  # Of a LossScaleOptimizer.
    group = keras_layers.children(group).get("inner_optimizer", group)
    state, variables = (
        keras_layers.own_arrays(path, group),
        keras_layers.variables(path, root, config),
    )

    if given.names is not None:
        variables, attempts = _renamed(variables, given.names), [list(given.names)]
    else:  # A layer may have been frozen after the optimizer was built.
        weights = [
            n for n, v in variables.items() if not v.is_statistic and v.array.dtype.kind != "i"
        ]
        attempts = [[name for name in weights if not variables[name].frozen], weights]
    try:
        for names in attempts:
            optimizer, probes = _probe(about, {name: variables[name].array for name in names})
            if len(optimizer.variables) == len(state):
                return _run(about, optimizer, probes, state, variables, names, given.names is None)
        raise positions.Undecided(f"its {len(state)} variables do not fit {len(names)} weights")
    except positions.Undecided as error:
        raise ValueError(
            f"its optimizer's state is stored by position, and {error}. "
            "Give --names FILE.json (names=): [v.path for v in model.trainable_variables]"
        ) from None


def _optimizer(about: Mapping[str, Any], **changes: Any) -> Any:
    """One of Keras's or ours. Keras would import what a config names, so it gets no such entry."""
    import keras

    module, name = about.get("module") or "", about["class_name"]
    kind = getattr(keras.optimizers, name, None) if module.startswith("keras") else None
    if module.startswith("lion_tf"):
        import lion_tf.optimizers  # noqa: F401  # It registers our classes.

        kind = keras.saving.get_registered_object(about["registered_name"])
    if not isinstance(kind, type) or not issubclass(kind, keras.optimizers.Optimizer):
        raise ValueError(f"its optimizer {module}.{name} is not one whose formula is known")
    settings = {**about["config"], **changes}
    if isinstance(settings["learning_rate"], dict):
        settings["learning_rate"] = keras.optimizers.schedules.PolynomialDecay(1.0, 1, 1.0)
    settings.pop("exclusions", None)
    return kind.from_config(settings)  # type: ignore[attr-defined]


def _probe(about: Mapping[str, Any], arrays: Mapping[str, Stored]) -> tuple[Any, list[Any]]:
    """The optimizer makes its variables in the order in which they were saved."""
    import keras

    from ..libraries.keras.live import stock

    optimizer = _optimizer(about, **{"no_decay": None} if "no_decay" in about["config"] else {})
    rule, probes = stock.rule_of(optimizer), []
    for name, array in arrays.items():
        own, tiny = rule._for_tensor(name, len(array.shape)), [min(n, 2) for n in array.shape]
        alike = own._slots_of(tiny).keys() == own._slots_of(array.shape).keys()
        zeros = np.zeros(tiny if alike else array.shape, array.dtype)
        probes.append(keras.Variable(zeros, dtype=array.dtype.name))
        probes[-1]._path = name
    optimizer.build(probes)
    return optimizer, probes


def _run(
    about: Mapping[str, Any],
    optimizer: Any,
    probes: list[Any],
    state: list[Stored],
    variables: _Variables,
    names: list[str],
    unsure: bool,
) -> Run:
    from lion_tf._keras.arguments import check_lr
    from lion_tf._keras.codes import raw

    from ..libraries.keras.live import stock

    check_lr(_optimizer(about).learning_rate)
    saved = {id(raw(own)): array for own, array in zip(optimizer.variables, state, strict=True)}
    held = [{s: saved[id(x)] for s, x in stock.slots_of(optimizer, p).items()} for p in probes]
    rule = stock.rule_of(_optimizer(about))
    full = [name for name, slot in rule._all_slots.items() if slot.axes is None]
    if unsure and rule.slots:
        shapes = {name: variables[name].array.shape for name in names}
        pairs = zip(held, shapes.values(), strict=True)
        group = [next((own[s].shape for s in full if s in own), shape) for own, shape in pairs]
        names = positions.by_place(shapes, {name: variables[name].place for name in names}, group)
    if optimizer.use_ema:
        warnings.warn("the moving average of the weights is not part of a snapshot", stacklevel=2)
    trained, left_out = {}, _excluded(about, [variables[name] for name in names])
    for name, slots, out in zip(names, held, left_out, strict=True):
        own_rule, weight = rule._with(weight_decay=0.0) if out else rule, variables[name].array
        trained[name] = own_rule._for_tensor(name, len(weight.shape)), weight, slots
    iterations = int(np.asarray(saved[id(optimizer._iterations)]))
    run = codec.decode(about["config"], iterations, trained, stock.is_stock(optimizer))
    for name, (lr, schedule) in run.schedules.items():  # The config does not have the live lr.
        reading, live = run.readings[name], lr * factor_at(schedule, run.count or 0)
        run.readings[name] = reading._replace(rule=reading.rule._with(lr=live))
    is_saved = "exclusions" in about["config"] or not about["module"].startswith("keras")
    if rule.weight_decay and not is_saved:
        unsaid = "Keras does not save the variables of exclude_from_weight_decay"
        run = run._replace(lacks={**run.lacks, "no_decay": unsaid})
    return run._replace(untrained={n: v.array for n, v in variables.items() if n not in trained})


def _excluded(about: Mapping[str, Any], variables: list[Variable]) -> list[bool]:
    """Our optimizers save the outcome of `exclude_from_weight_decay`."""
    from lion_tf._keras.exclusions import Exclusions

    exclusions = Exclusions(**about["config"].get("exclusions") or {})
    paths = ["/".join((*v.layers, v.role)) for v in variables]
    return exclusions.located(paths).of([SimpleNamespace(name=v.role) for v in variables])


def _renamed(variables: _Variables, paths: Any) -> dict[str, Variable]:
    """With the user's paths, each of which ends in a layer's name and that of its next variable."""
    layers: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, variable in variables.items():
        layers[variable.layers].append(name)
    endings = defaultdict(list)
    for chain in layers:
        for start in range(len(chain)):
            endings[chain[start:]].append(chain)
    found, used = dict(variables), Counter[tuple[str, ...]]()
    for path in positions.checked(paths):
        *words, role = path.split("/")
        fitting = (endings.get(tuple(words[start:])) for start in range(len(words)))
        chains = next(filter(None, fitting), [()] if () in layers else [])
        if len(chains) != 1 or used[chains[0]] == len(layers[chains[0]]):
            raise ValueError(f"{path!r} of the names is not one of its variables")
        own = layers[chains[0]]
        name = next((n for n in own if variables[n].role == role), own[used[chains[0]]])
        used[chains[0]] += 1
        found[path] = found.pop(name)._replace(role=role)
    return found
