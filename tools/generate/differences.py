"""docs/reference/differences.md, from the rules' dialects."""

from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from lion_core import SGD, Adagrad, Adam, Lamb, RMSprop, Rule, Yogi
from lion_core._define.registry import BUILT_IN

from .markdown import shown, table

TEMPLATE = Path(__file__).with_name("differences.template.md")

#: Libraries that have no default lr, beside the rules in which they have one after all.
NO_DEFAULT_LR = {"optax": (), "flax": (), "tff": ("SGD",)}

#: A rule, its arguments, the start, the gradient, and the lr of each step.
EXAMPLES: list[tuple[type[Rule], dict[str, Any], list[float], list[float], list[float]]] = [
    (Lamb, {"weight_decay": 0.1}, [3, 4], [1, -1], [0.1]),
    (SGD, {"momentum": 0.9}, [0], [1], [0.1, 0.01]),
    (Yogi, {}, [0], [0.1], [0.01]),
    (Adagrad, {}, [0], [0.1], [0.01]),
    (Adam, {"eps": 1e-5}, [0], [1e-6], [0.001]),
    (RMSprop, {"alpha": 0.99, "eps": 0.01}, [0], [0.1], [0.01]),
]


def page() -> str:
    tables = [f"### {name}\n\n{_settings_table(name)}" for name in sorted(BUILT_IN)]
    template = Template(TEMPLATE.read_text(encoding="utf-8"))
    return template.substitute(settings="\n\n".join(tables), examples=_examples_table())


def _settings_table(name: str) -> str:
    ours = BUILT_IN[name]()
    dialects = [BUILT_IN[name](like=like) for like in BUILT_IN[name].dialects]
    rows = [
        [
            f"`{setting}`",
            shown(getattr(ours, setting)),
            *(_cell(d, ours, setting) for d in dialects),
        ]
        for setting in ours._settings()
        if any(getattr(dialect, setting) != getattr(ours, setting) for dialect in dialects)
    ]
    return table(["Setting", "Our default", *BUILT_IN[name].dialects], rows)


def _cell(dialect: Rule, ours: Rule, setting: str) -> str:
    value = getattr(dialect, setting)
    if value != getattr(ours, setting):
        return f"**{shown(value)}**"
    if setting == "lr" and ours._name not in NO_DEFAULT_LR.get(str(dialect.like), BUILT_IN):
        return "none"
    return shown(value)


def _examples_table() -> str:
    rows = []
    for kind, arguments, start, gradient, lrs in EXAMPLES:
        ends: dict[str, list[str]] = {}
        for like in kind.dialects:
            rule, p = kind(like=like, **arguments), np.array(start, float)
            state = rule.init(p)
            for lr in lrs:
                p, state = rule.step(p, np.array(gradient, float), state, lr=lr)
            ends.setdefault(shown(float(f"{p[0]:.4g}")), []).append(like)
        call = ", ".join(f"{key}={shown(value)}" for key, value in arguments.items())
        given = [", ".join(shown(float(x)) for x in numbers) for numbers in (start, gradient, lrs)]
        results = "; ".join(f"**{end}** {', '.join(likes)}" for end, likes in ends.items())
        rows.append([f"`{kind.__name__}({call})`", *given, results])
    return table(["Rule", "p", "g", "lr of each step", "The first weight ends at"], rows)
