"""A file of Keras's. No layer is built: only the optimizer is, over tiny variables."""

import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lion_core._compile.schedule import factor_at
from lion_core._files import formats
from lion_core._util.extras import require
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..libraries.keras import codec
from ..snapshot import Averages, Run, in_train_mode
from . import keras_layers, keras_optimizer, positions
from .files import Archive, Span, Window, read_json
from .given import Given
from .keras_layers import Variable
from .keras_optimizer import Saved

WEIGHTS = "model.weights.h5"

_NAMES = "--names FILE.json (names=): [v.path for v in model.trainable_variables]"
_Variables = Mapping[str, Variable]


def is_keras(path: Path) -> bool:
    return path.name.endswith((".keras", ".weights.h5")) or (path / WEIGHTS).exists()


def read(path: Path, given: Given) -> Run:
    config, root = _opened(path)
    saved = keras_optimizer.read(path, root, config, given.optimizer)
    variables = keras_layers.variables(path, root, config)
    if merged := [name for name, x in variables.items() if x.has_lora and not x.frozen]:
        raise ValueError(
            f"Keras merged the LoRA factors of {listed(merged)} when it saved them, so the file "
            "lacks the tensors that were trained: take lion_tf.snapshot of the live run"
        )
    try:
        if given.names is not None:
            variables = _renamed(variables, given.names)
        owners = _owners(saved, variables, keras_layers.name_of(root))
        if given.names is not None:
            names = _fitting(saved, variables, [list(given.names)])
        elif owners and all(len(own) == 1 for own in owners):
            names = _fitting(saved, variables, [[name for (name,) in owners]])
        else:
            names = _fitting(saved, variables, _attempts(saved, variables))
            names = _ordered(saved, variables, names)
        for name, own in zip(names, owners, strict=False):
            if own and name not in own:
                raise positions.Undecided(f"what would be for {name!r} was saved for {listed(own)}")
        return _run(saved, variables, names)._replace(known=keras_layers.known(variables, config))
    except positions.Undecided as error:
        shapes = {x.array.shape for x in variables.values()}
        if odd := [str(x.shape) for x in saved.state if len(x.shape) > 1 and x.shape not in shapes]:
            raise ValueError(
                f"its optimizer has variables of shape {listed([*dict.fromkeys(odd)])}, and no "
                "weight does. Keras leaves the factors of enable_lora out of a file, so for those "
                f"take lion_tf.snapshot of the live run. Else, {error}: give {_NAMES}"
            ) from None
        raise ValueError(
            f"its optimizer's state is stored by position, and {error}. Give {_NAMES}"
        ) from None


def _opened(path: Path) -> tuple[dict[str, Any], Any]:
    """The model's config, which `save_weights` does not write, and the root of its weights."""
    if path.is_file() and formats.format_of(Span.of(path).first_bytes()) == formats.HDF5:
        config, weights = {}, Span.of(path)
    else:
        archive = None if path.is_dir() else Archive(Span.of(path))
        entry = archive.checked if archive else lambda name: Span.of(path / name)
        held = archive.entries if archive else map(Path.as_posix, path.rglob("*"))
        if any(name.endswith("/vocabulary.txt") for name in held):
            warnings.warn("its layers' vocabularies are not part of a snapshot", stacklevel=5)
        config, weights = read_json(entry("config.json")), entry(WEIGHTS)
    require("Converting a Keras model", "tensorflow", "keras", "h5py")
    import h5py

    root = h5py.File(Window(weights), "r")
    if not config and "vars" not in root:
        raise ValueError(
            "it is an HDF5 file in another layout than Keras 3's, such as a legacy .h5 model: "
            'load it, and save it with model.save("NAME.keras")'
        )
    return config, root


def _owners(saved: Saved, variables: _Variables, model: str | None) -> list[list[str]]:
    """For each position of one of our optimizers, the weights that have its marks."""
    if saved.marks is None:
        return []
    from lion_tf._keras.owners import samples

    found = defaultdict(list)
    for name, variable in variables.items():
        if variable.array.dtype.kind not in "iubOS":
            found[samples(variable.array).tobytes()].append(name)

    def has_path(name: str, checksum: float) -> bool:
        return checksum in [zlib.crc32(path.encode()) for path in (name, f"{model}/{name}")]

    alike = ((found[row[1:].tobytes()], row[0]) for row in saved.marks)
    return [[name for name in own if has_path(name, checksum)] or own for own, checksum in alike]


def _attempts(saved: Saved, variables: _Variables) -> list[list[str]]:
    """A layer may have been frozen after the build, and a variable may never have been trained."""
    floats = [name for name, x in variables.items() if x.array.dtype.kind not in "iub"]
    weights = [name for name in floats if not variables[name].is_statistic]
    unfrozen = [name for name in weights if not variables[name].frozen]
    shapes = {x.shape for x in saved.state[2:]}
    with_slots = [name for name in unfrozen if variables[name].array.shape in shapes]
    return [unfrozen, weights, with_slots]


def _fitting(saved: Saved, variables: _Variables, attempts: list[list[str]]) -> list[str]:
    """The first for which the optimizer makes as many variables as were saved."""
    for names in filter(None, attempts):
        optimizer, _ = _probe(saved.about, {name: variables[name].array for name in names})
        if len(saved.state) - len(optimizer.variables) in (0, len(_swapped(optimizer))):
            return names
    raise positions.Undecided(
        f"its {len(saved.state)} variables do not fit {len(attempts[0])} weights"
    )


def _swapped(optimizer: Any) -> list[str]:
    """The weights whose training weights follow its variables in a file of eval mode."""
    from ..libraries.keras.live import stock

    return [x.path for x, _ in optimizer._swapped()] if stock.has_modes(optimizer) else []


def _ordered(saved: Saved, variables: _Variables, names: list[str]) -> list[str]:
    """By the slots' shapes. Among equal ones the model's order decides, if the others keep it."""
    from ..libraries.keras.live import stock

    rule = stock.rule_of(keras_optimizer.built(saved.about))
    if not rule.slots:
        return names
    _, held, _ = _held(saved, variables, names)
    full = [name for name, slot in rule._all_slots.items() if slot.axes is None]
    shapes = {name: variables[name].array.shape for name in names}
    pairs = zip(held, shapes.values(), strict=True)
    group = [next((own[s].shape for s in full if s in own), shape) for own, shape in pairs]
    found = positions.by_place(shapes, {name: variables[name].place for name in names}, group)
    turns = {name: at for at, name in enumerate(found)}
    for a, b in pairwise(names if len(set(group)) < len(group) else ()):
        places = zip(variables[a].place, variables[b].place, strict=False)
        apart = next((x for x in places if x[0] != x[1]), ("",))
        if all(isinstance(part, int) for part in apart) and turns[a] > turns[b]:
            raise positions.Undecided(f"it has {b!r} before {a!r}, unlike the model")
    return found


def _probe(about: Mapping[str, Any], arrays: Mapping[str, Stored]) -> tuple[Any, list[Any]]:
    """The optimizer makes its variables in the order in which they were saved."""
    import keras

    from ..libraries.keras.live import stock

    changes = {"no_decay": None} if "no_decay" in about["config"] else {}
    optimizer = keras_optimizer.built(about, **changes)
    rule, probes = stock.rule_of(optimizer), []
    for name, array in arrays.items():
        own, tiny = rule._for_tensor(name, len(array.shape)), [min(n, 2) for n in array.shape]
        alike = own._slots_of(tiny).keys() == own._slots_of(array.shape).keys()
        zeros = np.zeros(tiny if alike else array.shape, array.dtype)
        probes.append(keras.Variable(zeros, dtype=array.dtype.name))
        probes[-1]._path = name
    optimizer.build(probes)
    return optimizer, probes


def _held(
    saved: Saved, variables: _Variables, names: list[str]
) -> tuple[Any, list[dict[str, Stored]], dict[int, Stored]]:
    """A probe, each weight's slots, and the saved array by the id of each variable of the probe."""
    from lion_tf._keras.codes import raw

    from ..libraries.keras.live import stock

    optimizer, probes = _probe(saved.about, {name: variables[name].array for name in names})
    arrays = {id(raw(own)): x for own, x in zip(optimizer.variables, saved.state, strict=False)}
    held = [{s: arrays[id(x)] for s, x in stock.slots_of(optimizer, p).items()} for p in probes]
    return optimizer, held, arrays


def _run(saved: Saved, variables: _Variables, names: list[str]) -> Run:
    from lion_tf._keras.saved_state import Stamp

    from ..libraries.keras.live import stock

    optimizer, held, arrays = _held(saved, variables, names)
    for own, array in zip(optimizer.variables, saved.state, strict=False):
        if len(own.shape) != len(array.shape):
            raise positions.Undecided(f"its variable of shape {array.shape} is no {own.name}")
    if isinstance(stamp := optimizer.variables[0], Stamp):
        stamp.check_rule(np.asarray(saved.state[0]))
    about = saved.about
    if (last := arrays.get(id(optimizer._learning_rate))) is not None:  # A callback may set it.
        about = {**about, "config": {**about["config"], "learning_rate": np.asarray(last).item()}}
    rule = stock.rule_of(keras_optimizer.built(about))
    if hasattr(rule, "interpolate") and "interpolate" not in about["config"]:
        warnings.warn(
            f"Keras's {rule._name} has another formula on JAX, and a file does not name its "
            f"backend. It is read with interpolate={rule.interpolate}, as KERAS_BACKEND says",
            stacklevel=5,
        )
    trained, left_out = {}, _excluded(about, [variables[name] for name in names])
    for name, slots, out in zip(names, held, left_out, strict=True):
        own_rule, weight = rule.replace(weight_decay=0.0) if out else rule, variables[name].array
        own_rule = own_rule._for_tensor(name, len(weight.shape))
        shared = {slot: arrays[id(x)] for slot, x in stock.shared_of(optimizer, own_rule).items()}
        trained[name] = own_rule, weight, slots | shared
    iterations = int(np.asarray(arrays[id(optimizer._iterations)]))
    run = codec.decode(about["config"], iterations, trained, stock.is_stock(optimizer))
    if _swapped(optimizer) and np.asarray(arrays[id(optimizer._own.mode)]) == iterations + 1:
        kept = dict(zip(_swapped(optimizer), saved.state[len(arrays) :], strict=False))
        run.readings.update({k: in_train_mode(x, kept.get(k)) for k, x in run.readings.items()})
    for name, (lr, schedule) in run.schedules.items():  # The config does not have the live lr.
        reading, live = run.readings[name], lr * factor_at(schedule, run.count or 0)
        run.readings[name] = reading._replace(rule=reading.rule.replace(lr=live))
    is_saved = "exclusions" in about["config"] or not about["module"].startswith("keras")
    if rule.weight_decay and not is_saved:
        unsaid = "Keras does not save the variables of exclude_from_weight_decay"
        run = run._replace(lacks={**run.lacks, "no_decay": unsaid})
    if optimizer.use_ema and iterations:  # Until the first step they are zeros.
        pairs = zip(names, optimizer._model_variables_moving_average, strict=True)
        averages = {name: arrays[id(x)] for name, x in pairs}
        run = run._replace(averages=Averages(averages, iterations, float(optimizer.ema_momentum)))
    untrained = {name: x.array for name, x in variables.items() if name not in trained}
    return run._replace(untrained=untrained, loss_scale=saved.loss_scale)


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
