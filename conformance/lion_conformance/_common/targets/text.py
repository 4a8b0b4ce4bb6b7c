"""An optimizer given as text: `module:name`, or a call as it stands in a script.

Nothing is evaluated. Arguments are literals, and only optimizers and their parts are called.
"""

import ast
import functools
import importlib
import inspect
import os
import pkgutil
import sys
from typing import Any

from lion_core import Clip, NoDecay, Rule, Schedule

from .target import is_subclass, unbound, without_exits

#: How scripts often start a name, and the module that they mean.
_ALIASES = {
    "optim.": "torch.optim.",
    "tf.keras.": "keras.",
    "tensorflow.keras.": "keras.",
    "tf.optimizers.": "keras.optimizers.",
}
_OPTAX_PACKAGES = ("optax", "lion_jax")
_KERAS_SCHEDULES = "keras.optimizers.schedules"
_RECORDS = (Clip, NoDecay, Schedule)
_EXAMPLE = "torch.optim:AdamW or 'torch.optim.AdamW(lr=3e-4)'"


@without_exits()
def optimizer_from(text: str) -> Any:
    """What the text names. A call becomes a `partial`, without a torch optimizer's parameters."""
    if ":" in text and "(" not in text:
        return resolve(text)
    try:
        (statement,) = ast.parse(text.strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        statement = ast.Pass()
    call = statement.value if isinstance(statement, ast.Expr | ast.Assign) else None
    if not isinstance(call, ast.Call):
        raise ValueError(f"name an optimizer or paste its call, such as {_EXAMPLE}; got {text!r}")
    return _bind(call)


@without_exits()
def resolve(spec: str) -> Any:
    """The object that `module:name` stands for. The current folder is searched too."""
    module, _, path = spec.partition(":")
    if not module or not path:
        raise ValueError(
            f"name an optimizer as module:name, such as torch.optim:AdamW; got {spec!r}"
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found = importlib.import_module(module)
    except Exception as error:
        raise ValueError(f"cannot import {module}: {type(error).__name__}: {error}") from error
    try:
        return functools.reduce(getattr, path.split("."), found)
    except AttributeError:
        raise ValueError(f"{module} has no {path!r}") from None


def arguments_of(call: ast.Call) -> tuple[list[ast.expr], dict[str, ast.expr]]:
    """By position and by name. Python's parser alone lets a repeated name pass."""
    named: dict[str, ast.expr] = {}
    if any(isinstance(x, ast.Starred) for x in call.args) or not all(x.arg for x in call.keywords):
        raise ValueError(f"write out the arguments of {ast.unparse(call.func)}: no * or **")
    for keyword in call.keywords:
        if named.setdefault(str(keyword.arg), keyword.value) is not keyword.value:
            raise ValueError(f"{ast.unparse(call.func)} got {keyword.arg} twice")
    return list(call.args), named


def _bind(call: ast.Call, is_argument: bool = False) -> functools.partial:
    function = _callee(call.func, is_argument)
    positional, named = arguments_of(call)
    names = _positional_names(function)
    if is_subclass(function, "torch.optim", "Optimizer"):
        params = positional[0] if positional else named.pop("params", None)
        if params and any(map(_is_dict, ast.walk(params))):
            raise ValueError("parameter groups are not read: give one group's options as arguments")
        if isinstance(params, ast.Constant) and params.value is not Ellipsis:
            raise ValueError(f"the first argument stands for the parameters, got {params.value!r}")
        positional, names = positional[1:], names[1:]

    values = [_value(node) for node in positional]
    keywords = {name: _value(node) for name, node in named.items()}
    if len(values) > len(names):  # As in optax.chain.
        return functools.partial(function, *values, **keywords)
    if twice := keywords.keys() & names[: len(values)]:
        raise ValueError(f"{ast.unparse(call.func)} got {', '.join(sorted(twice))} twice")
    return functools.partial(function, **dict(zip(names, values, strict=False)), **keywords)


def _is_dict(node: ast.AST) -> bool:
    called = isinstance(node, ast.Call) and ast.unparse(node.func) == "dict"
    return called or isinstance(node, ast.Dict | ast.DictComp)


def _positional_names(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]


def _value(node: ast.expr) -> Any:
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    is_part = called.startswith(("optax.", "lion_core.")) or ".optimizers.schedules." in called
    if isinstance(node, ast.Call) and is_part:
        return _bind(node, is_argument=True)()
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ValueError(f"arguments must be literals, got {ast.unparse(node)}") from None


def _callee(node: ast.expr, is_argument: bool) -> Any:
    name = ast.unparse(node)
    for alias, module in _ALIASES.items():
        if name.startswith(alias):
            name = module + name.removeprefix(alias)
    parts = name.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"give the optimizer's full name, such as torch.optim.AdamW; got {name}")
    found = _find(name)
    function = unbound(found)  # Some of optax's factories are a `partial` of another.
    is_optimizer = (
        is_subclass(found, "torch.optim", "Optimizer")
        or is_subclass(found, "keras", "Optimizer")
        or (is_argument and is_subclass(found, _KERAS_SCHEDULES, "LearningRateSchedule"))
        or (isinstance(found, type) and issubclass(found, (Rule, *_RECORDS)))
        or (inspect.isfunction(function) and function.__module__.split(".")[0] in _OPTAX_PACKAGES)
    )
    if not is_optimizer:
        raise ValueError(
            f"{name} is not an optimizer class of torch or Keras, or a function of optax; "
            "name anything else as module:name"
        )
    return found


def _find(name: str) -> Any:
    package, _, path = name.partition(".")
    try:
        return resolve(f"{package}:{path}")
    except ValueError as error:
        try:  # A package need not import its submodules.
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise error from None
