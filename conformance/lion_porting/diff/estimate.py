"""The faulty layer, estimated from how the gap is spread, where `layers` cannot prove one.

A fault reaches every gradient, but mostly it is diluted on the way. Another eps in a norm scales
its output, and so the gradient of its scale, but not that of its bias.
"""

from collections.abc import Sequence

import numpy as np

from lion_conformance._common.arrays import wide
from lion_core._util.lists import listed

from .invariance import compare_eps
from .layers import Layers, Moment, Place, by_layer, is_norm, layer_of
from .report import SIDES

#: No layer stands out if the largest gap is below this many times the median.
_FLAT = 1.5
_UNRELATED = 0.7
#: A norm is suspect if the largest gap is small, and the norm's factor is this share of it.
#: With nearly all of it, it is so even where the eps seems to be the same.
_SMALL, _SHARE, _NEARLY_ALL = 0.1, 0.2, 0.85


def estimate(
    layers: Layers, steps: Sequence[tuple[Moment, Moment]], gaps: dict[str, float]
) -> Place:
    """`gaps` are those of the first of `steps`, each relative to its own tensor."""
    ranked = sorted(gaps, key=gaps.__getitem__, reverse=True)
    peak, usual = gaps[ranked[0]], float(np.median(list(gaps.values())))
    factors = _norm_factors(*steps[0], ranked)
    likeliest = max(factors, key=factors.__getitem__, default=None)
    found = list(compare_eps(layers, steps, peak))
    for norm, larger in found:
        named = norm or likeliest
        if named and larger is not None and factors.get(named, 0) > _SHARE / 2 * peak:
            summary = f"the norm {norm!r}" if norm else f"a norm, most likely {named!r}"
            evidence = (
                f"The scale of its input matters more in {SIDES[larger]}, whose eps is larger."
            )
            return Place(named, f"the eps of {summary}", evidence, is_norm=True)
    if len({*map(layer_of, gaps)}) > 1 and usual > _UNRELATED:
        return Place(None, "the data, the labels or the whole model", "No layer is near.")
    if peak < _FLAT * usual:
        summary = "the loss, the labels, the data or the last layer"
        return Place(None, summary, "No layer stands out.")
    most = [name for name in ranked if gaps[name] > (peak + usual) / 2] or ranked
    near, evidence = [*map(layer_of, most)], f"The gap peaks in {listed(most)}."
    share = factors[likeliest] / peak if likeliest and 0 < peak < _SMALL else 0
    if share < _NEARLY_ALL and any(norm in (None, likeliest) for norm, _ in found):
        near = [layer for layer in near if layer not in factors] or near
    elif likeliest and share > _SHARE:
        near.insert(0, likeliest)
        evidence += f" Compare the eps of {likeliest!r}, and then what follows that norm."
    near = list(dict.fromkeys(near))[:2]
    return Place(near[0], f"the model, in or near {' and '.join(map(repr, near))}", evidence)


def _norm_factors(a: Moment, b: Moment, names: list[str]) -> dict[str, float]:
    """By norm, how much its scale's gradient grew or shrank against its bias's, or else all."""
    layers = by_layer(names, a, b)
    growth = {name: _growth(a.grads[name], b.grads[name]) for x in layers.values() for name in x}
    usual, factors = np.median([*growth.values()] or 1), {}
    for layer, own in layers.items():
        for scale in own if len(own) <= 2 and is_norm(own, a) else ():
            if wide(a.weights[scale]).mean() > wide(a.weights[scale]).std():
                base = next((growth[name] for name in own if name != scale), usual)
                factors[layer] = float(abs(growth[scale] / base - 1))
    return factors


def _growth(a: np.ndarray, b: np.ndarray) -> float:
    return wide(a) @ wide(b) / (wide(a) @ wide(a))
