"""Each adapter's typed signatures. They are written out for editors and `inject_hyperparams`."""

import ast
import inspect
import subprocess
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

from lion_core import Rule
from lion_core._define import spelling
from lion_core._define.registry import BUILT_IN
from lion_core._util import checks

from . import rule_files

_NOTE = "Written by `python -m tools.generate`: do not edit."
_NUMBER = "float | Schedule"
_RECORDS = {
    "schedule": "Schedule | None",
    "clip": "Clip | None",
    "no_decay": "NoDecay | Sequence[str] | None",
    "slot_dtype": "SlotDtype",
    "ns_coefficients": "Sequence[float] | Sequence[Sequence[float]] | str",
    "split": "int | Sequence[int] | None",
}
_CORE = """import lion_core
from lion_core import Clip, NoDecay, Schedule
from lion_core._util.checks import DEFAULT"""

#: Arguments that scripts written for other libraries pass, and that stand for no setting.
_TORCH_EXTRAS = {
    "Lion": ["use_triton: bool = DEFAULT"],
    "Adafactor": ["eps: tuple[float | None, float] = DEFAULT"],
    "Prodigy": ["fsdp_in_use: bool = DEFAULT", "slice_p: int = DEFAULT"],
}
_KERAS_EXTRAS = {
    "Lion": [
        "lr: LearningRate = DEFAULT",
        "betas: tuple[float, float] = DEFAULT",
        "use_triton: bool = False",
    ]
}

_TORCH = f'''"""The torch optimizers. {_NOTE}"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

{_CORE}

from ._optim.base import RuleOptimizer
from ._optim.evaluation import Evaluating

SlotDtype = torch.dtype | str | Mapping[str, torch.dtype | str] | None
'''
_TORCH_STUB = f"""# {_NOTE}

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lion_core import Clip, NoDecay, Schedule

from .._optimizers import SlotDtype
"""
_KERAS = f'''"""The Keras optimizers. {_NOTE}"""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import keras

{_CORE}

from ._keras.arguments import KerasOptions
from ._keras.own import RuleOptimizer

#: A number, a schedule of ours or of Keras's, or a function of no arguments.
LearningRate = float | Schedule | Callable[..., Any]
SlotDtype = Any

# Saved models name their optimizer as "lion_tf>Lion", so this is part of their format.
_serializable = keras.saving.register_keras_serializable(package="lion_tf")
'''
_OPTAX = f'''"""The optax factories. {_NOTE}"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike
from optax import GradientTransformationExtraArgs

{_CORE}

from ._engine.arguments import Scalar, ScalarOrSchedule, build

SlotDtype = DTypeLike | Mapping[str, DTypeLike] | None
'''


def sources() -> dict[str, str]:
    kinds = [BUILT_IN[name] for name in sorted(BUILT_IN)]
    names = [kind._name for kind in kinds]
    imports = [f"from .{rule_files.classes()[name][0]} import {name}\n" for name in names]
    core = f'"""One file for each optimizer. {_NOTE}"""\n\n{"".join(imports)}'
    files = {
        "lion_core/_rules/__init__.py": (core, names, []),
        "lion_torch/_optimizers.py": (_TORCH, names, map(_torch, kinds)),
        "lion_tf/_optimizers.py": (_KERAS, names, map(_keras, kinds)),
        "lion_jax/_factories.py": (
            _OPTAX,
            list(map(spelling.factory_name, kinds)),
            map(_optax, kinds),
        ),
    }
    return {
        path: _tidied(path, "\n".join([head, f"__all__ = {exported}\n", *parts]))
        for path, (head, exported, parts) in files.items()
    }


def torch_stub() -> dict[str, str]:
    """The types of `lion_torch.optim`, whose classes are made at import from torch's."""
    from lion_torch import optim  # Only now, when every rule's file has been imported.

    ours = {name: x for name in optim.__all__ if hasattr(x := getattr(optim, name), "_spelling")}
    others = [f"from torch.optim import {x} as {x}" for x in optim.__all__ if x not in ours]
    path = "lion_torch/optim/__init__.pyi"
    return {path: _tidied(path, "\n".join([_TORCH_STUB, *others, *map(_drop_in, ours.values())]))}


def _drop_in(ours: Any) -> str:
    stock, own = ours._spelling.stock, ours._spelling.own
    constructor: Any = ast.parse(textwrap.dedent(inspect.getsource(stock.__init__))).body[0]
    constructor.args.defaults = list(map(ast.Constant, stock.__init__.__defaults__))  # Not names.
    arguments = [
        ast.unparse(constructor.args),
        *([] if constructor.args.kwonlyargs else ["*"]),
        *(f"{name}: {_type(ours._kind, name, 'float')} = {x!r}" for name, x in own.items()),
    ]
    return (
        f"class {stock.__name__}(torch.optim.{stock.__name__}):\n"
        f"    def __init__({', '.join(arguments)},) -> None: ..."
    )


def _torch(kind: type[Rule]) -> str:
    types = {name: _type(kind, name, _NUMBER) for name in kind._settings()}
    types["lr"] = f"{_NUMBER} | Tensor"
    aliases = _torch_aliases(kind)
    arguments = [
        "self, params: ParamsT",
        *_arguments(kind, "torch", _own_order(kind), types),
        "foreach: bool | None = None, fused: bool | None = None, capturable: bool = False",
        *(f"{name}: {hint} = DEFAULT" for name, (hint, _) in aliases.items()),
        *_TORCH_EXTRAS.get(kind._name, []),
    ]
    doc = _docstring(kind, "torch", [text for _, text in aliases.values()])
    base = "Evaluating" if kind._has_evaluate() else "RuleOptimizer"
    return _class(kind, base, doc, arguments, "params, locals()")


def _torch_aliases(kind: type[Rule]) -> dict[str, tuple[str, str]]:
    """The arguments of torch.optim, or else of its like, that have another name or form here."""
    libraries = {"torch"} & kind.dialects.keys() or kind.dialects.keys() - spelling.USUAL.keys()
    found = {}
    for library in sorted(libraries):
        dialect = kind.dialects[library]
        for ours, name in dialect.names.items():
            meant = " and ".join(f"`{x}`" for x, its in dialect.names.items() if its == name)
            found[name] = _type(kind, ours, "float"), f"{library}'s `{name}` is {meant}."
        for (ours, value), asked in dialect.options.items():
            for name in asked.keys() - kind._settings().keys():
                text = f"{library}'s `{name}={asked[name]}` is `{ours}={value!r}`."
                found.setdefault(name, ("bool", text))
    return found


def _keras(kind: type[Rule]) -> str:
    types = {name: _type(kind, name, _NUMBER, paired=False) for name in kind._settings()}
    types |= {"lr": "LearningRate", "weight_decay": f"{_NUMBER} | None"}
    arguments = [
        "self",
        *_arguments(kind, "keras", _stock_order(kind, "keras"), types),
        *_KERAS_EXTRAS.get(kind._name, []),
        "**keras_options: Unpack[KerasOptions]",
    ]
    doc = _docstring(kind, "keras")
    return "@_serializable\n" + _class(kind, "RuleOptimizer", doc, arguments, "locals()")


def _optax(kind: type[Rule]) -> str:
    types = {name: _type(kind, name, "Scalar", paired=False) for name in kind._settings()}
    types |= dict.fromkeys(("lr", "weight_decay"), "ScalarOrSchedule")
    types |= {"momentum": "Scalar | None"} if "momentum" in types else {}
    first = _stock_order(kind, "optax")
    for name, slot in spelling.OPTAX_SLOT_DTYPES.items():
        if name in first or slot in kind().slots:
            types[name] = "DTypeLike | None"
    arguments = [*_arguments(kind, "optax", first, types), "mask: Any = None"]
    name = spelling.factory_name(kind)
    return (
        f"def {name}({', '.join(arguments)},) -> GradientTransformationExtraArgs:\n"
        f"{_docstring(kind, 'optax')}\n    return build(lion_core.{kind._name}, locals())\n"
    )


def _own_order(kind: type[Rule]) -> list[str]:
    return [x.name for x in inspect.signature(kind).parameters.values() if x.kind < x.KEYWORD_ONLY]


def _stock_order(kind: type[Rule], library: str) -> list[str]:
    """The positional settings: the stock optimizer's, or without one the rule's own."""
    if library not in kind.dialects:
        return _own_order(kind)
    first = kind.dialects[library].arguments.partition("*")[0].split()
    return list(dict.fromkeys([*first, "weight_decay"]))


def _arguments(
    kind: type[Rule], library: str, first: list[str], types: dict[str, str]
) -> list[str]:
    """The positional ones, then the rule's own, then those of every rule."""
    names = spelling.argument_names(kind, library)

    def declared(settings: Iterable[str]) -> list[str]:
        return [f"{name}: {types[x]} = DEFAULT" for x in settings for name in names.get(x, [x])]

    rest = sorted((name for name in types if name not in first), key=Rule._settings().__contains__)
    return [*declared(first), "*", "like: str | None = None", *declared(rest)]


def _type(kind: type[Rule], name: str, number: str, paired: bool = True) -> str:
    default, check, *_ = kind._settings()[name]
    if check is checks.axis_numbers:
        return "int | Sequence[int] | None"
    if isinstance(check, checks.Optional) and isinstance(default, float):
        return f"{number} | None"
    if isinstance(default, tuple) and name not in _RECORDS:
        return f"tuple[{', '.join([number] * len(default))}]" if paired else number
    plain = {float: number, type(None): f"{number} | None"}
    return _RECORDS.get(name) or plain.get(type(default), type(default).__name__)


def _class(kind: type[Rule], base: str, doc: str, arguments: list[str], passed: str) -> str:
    return (
        f"class {kind._name}({base}):\n{doc}\n\n    _kind = lion_core.{kind._name}\n\n"
        f"    def __init__({', '.join(arguments)},) -> None:\n        super().__init__({passed})\n"
    )


def _docstring(kind: type[Rule], library: str, more: Iterable[str] = ()) -> str:
    sentences = [f"`lion_core.{kind._name}` describes the arguments and has the defaults."]
    if dialect := kind.dialects.get(library):
        stock = f"`{dialect.optimizer}`" if dialect.optimizer else library
        sentences.append(f'With `like="{library}"` it computes what {stock} does.')
    body = textwrap.fill(" ".join([*sentences, *more]), 96, break_on_hyphens=False)
    summary = inspect.cleandoc(kind.__doc__ or "").partition("\n")[0]
    return textwrap.indent(f'"""{summary}\n\n{body}\n"""', "    ")


def _tidied(path: str, text: str) -> str:
    text = ruff(["check", "--fix-only", "--select=I,RUF022", "--unsafe-fixes"], path, text)
    return ruff(["format"], path, text)


def ruff(command: list[str], path: str, text: str) -> str:
    """What the command makes of a file's text."""
    line = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", path]
    return subprocess.check_output(line, input=text, encoding="utf-8")
