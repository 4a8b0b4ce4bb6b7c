"""Whether a step is Muon's, and if not, which of the known mistakes it is.

In bfloat16, Newton-Schulz fills the null space of a low-rank momentum with noise as large as the
step. So steps are compared by a sketch that sees only the reference's own rows and columns.
"""

from collections.abc import Iterator

import numpy as np

from lion_core import Muon
from lion_core._frontend import Form

from ..replay import Replay

_PROBES = 32
#: The distance between sketches, as a share, beyond which mistakes are tried, and one is certain.
_SUSPECT, _WRONG = 0.08, 0.3
_SHARDS = (2, 4, 8, 3, 6, 16)


class Sketch:
    """One step of one matrix, from before it is taken.

    Args:
        update: The reference's, without weight decay.
        direction: The same without Newton-Schulz.
        decaying: The weights, with 0 for those that a cautious decay spares.
        noise: The rounding of the weights, as a share of the update.
    """

    def __init__(
        self,
        rule: Muon,
        form: Form,
        before: np.ndarray,
        grad: np.ndarray,
        update: np.ndarray,
        direction: np.ndarray,
        decaying: np.ndarray,
        noise: float,
    ) -> None:
        self._rule, self._form, self._noise = rule, form, noise
        matrix, random = self._matrix(update), np.random.default_rng(0)
        rows, columns = (random.standard_normal((n, _PROBES), np.float32) for n in matrix.shape)
        self._left, self._right = np.float64(matrix @ columns), np.float64(matrix.T @ rows)
        self._before, self._grad, self._update = map(self._of, (before, grad, update))
        self._decaying = self._before if decaying is before else self._of(decaying)
        self._direction = (direction / (abs(direction).max() or 1)).astype(np.float16)

    def mistake(self, after: np.ndarray) -> tuple[str, str] | None:
        """What was observed and the cause, unless the step is the reference's times a factor."""
        moved = self._of(after) - self._before
        if not np.isfinite(moved + self._update).all():
            return None
        own = self._distance(moved, self._update)
        if own <= _SUSPECT + self._noise:
            return None
        direction = self._direction.astype(np.float32).reshape(self._form.shape)
        if self._distance(moved, self._of(direction), self._grad) < min(own / 4, _SUSPECT):
            return "momentum SGD", "its momentum is not orthogonalised: it steps as under SGD"
        for axis, count, update in self._by_shard(direction):
            if self._distance(moved, self._of(update)) < min(own / 2, _SUSPECT + self._noise):
                cause = f"it is orthogonalised shard by shard, in {count} along axis {axis}"
                return "Muon by shard", f"{cause}, and not as one matrix"
        if own <= _WRONG + self._noise:
            return None
        return "another formula", "its steps follow another formula than Muon's"

    def _by_shard(self, direction: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        rule = self._rule.replace(
            momentum=0.0, weight_decay=0.0, clip=None, maximize=False, split=None
        )
        for count in _SHARDS:
            for axis in (0, direction.ndim - 1):
                if (length := direction.shape[axis]) >= count:
                    size = -(-length // count)  # As `torch.chunk` cuts.
                    shards = np.split(direction, range(size, length, size), axis)
                    steps = [self._orthogonal(rule, shard) for shard in shards]
                    yield axis, len(steps), np.concatenate(steps, axis)

    def _orthogonal(self, rule: Muon, x: np.ndarray) -> np.ndarray:
        replay = Replay(self._form._replace(shape=x.shape), None)
        return replay.unbounded_step(rule, x, -x, lr=1.0, updates=0).reshape(x.shape)

    def _distance(self, moved: np.ndarray, *updates: np.ndarray) -> float:
        """From any mix of those and a decay, as a share of what no decay explains."""

        def left_by(*columns: np.ndarray) -> float:
            basis = np.stack([x / (np.linalg.norm(x) or 1) for x in columns], axis=1)
            return float(np.linalg.norm(moved - basis @ np.linalg.lstsq(basis, moved, 1e-6)[0]))

        # At a low rank a decay could stand in for the update, and would leave only noise.
        sizes = np.linalg.norm([self._decaying, self._update, moved], axis=1)
        is_alike = abs(self._decaying @ self._update) > 0.5 * sizes[0] * sizes[1]
        whole = float(sizes[2]) if is_alike else left_by(self._decaying)
        return left_by(*updates, self._decaying) / (whole or 1)

    def _matrix(self, x: np.ndarray) -> np.ndarray:
        shape = self._form.shape
        return x.reshape((-1, shape[-1]) if self._form.output_axis else (shape[0], -1))

    def _of(self, x: np.ndarray) -> np.ndarray:
        return (self._left.T @ self._matrix(x).astype(np.float64) @ self._right).reshape(-1)
