"""Rules as users write them. Between them they use all of `lion_core.extend`."""

from lion_core import AdamW, Clip, Part, Partition, Schedule
from lion_core import extend as ex


class Signum(ex.Rule, name="tests.Signum"):
    lr: float = 1e-3
    beta: float = 0.9
    slots = {"m": ex.Slot()}

    def update(self, p, g, s):
        s.m = self.beta * s.m + (1 - self.beta) * g
        return -self.lr * ex.sign(s.m)


class NovoGrad(ex.Rule, name="tests.NovoGrad"):
    """A scalar slot that follows a norm, and weight decay of its own."""

    lr: float = 1e-2
    betas: tuple[float, float] = (0.9, 0.25)
    eps: float = 1e-6
    weight_decay: float = 0.01
    slots = {"m": ex.Slot(), "v": ex.Slot(axes=())}

    def update(self, p, g, s):
        b1, b2 = self.betas
        squared = ex.norm(g) ** 2
        s.v = ex.where(s.step == 1, squared, b2 * s.v + (1 - b2) * squared)
        s.m = b1 * s.m + g / (ex.sqrt(s.v) + self.eps) + self.weight_decay * p
        return -self.lr * s.m


class Everything(ex.Rule, name="tests.Everything"):
    """Every operator and function, with names that a kernel might use itself."""

    lr: float = 1e-2
    out: float = 0.6
    warmup: int = 2
    centered: bool = True
    slots = {"row": ex.Slot(0.5), "v0": ex.Slot(), "s0": ex.Slot(2.0), "t0": ex.Slot()}

    def update(self, p, g, s):
        d = g - ex.mean(g) if self.centered else g
        agrees = ((d * s.v0 > 0) & ~(p == 0)) | (s.step <= self.warmup)
        s.row = 0.9 * s.row + 0.1 * ex.abs(d) ** self.out
        s.v0, s.t0 = d, self.out**s.step
        gate = 1 / (1 + ex.exp(-p)) + ex.log(1 + s.row**2) * (g != 0)
        size = ex.minimum(ex.maximum(ex.rms(p), 1e-3), s.s0) * s.step**-0.5
        return -self.lr * size * agrees * gate * ex.sign(d) * (1 - self.out ** (s.step + 1))


class RowsAndColumns(ex.Rule, name="tests.RowsAndColumns"):
    """Slots with some axes. They differ from row to row once they are set from outside."""

    lr: float = 0.1
    slots = {"rows": ex.Slot(1.0, axes=(0,)), "columns": ex.Slot(2.0, axes=(-1,))}

    def update(self, p, g, s):
        s.rows = 0.5 * s.rows + ex.rms(g * s.columns)
        s.columns = 0.75 * s.columns
        return -self.lr * g * s.columns / (1 + s.rows)


class AlongAxes(ex.Rule, name="tests.AlongAxes"):
    """Every reduction along axes, and an orthogonal matrix, for tensors that have the axes."""

    lr: float = 0.1
    slots = {"m": ex.Slot(), "rows": ex.Slot(axes=(0,))}

    def update(self, p, g, s):
        s.m = 0.5 * s.m + g
        if len(self.shape) < 2:
            return -self.lr * s.m
        rest = range(1, len(self.shape))
        d = ex.orthogonalize(s.m - ex.mean(s.m, 0), [(1.5, -0.5, 0.01)], out_axes=0)
        s.rows = 0.9 * s.rows + ex.rms(d, rest) * ex.mean(g > ex.mean(p, -1), rest)
        return -self.lr * ex.where(s.rows > 0.1, d, 0) / (1 + s.rows + ex.norm(p, 0) / ex.norm(g))


class Drift(ex.Rule, name="tests.Drift"):
    """Reads neither the gradient nor its slot."""

    slots = {"calls": ex.Slot(axes=())}

    def update(self, p, g, s):
        s.calls += 1
        return -self.lr


class Averaged(ex.Rule, name="tests.Averaged"):
    """Evaluates a corrected average of its weights, which may be scaled to their norm."""

    lr: float = 0.1
    beta: float = 0.75
    rescale: bool = False
    slots = {"mean": ex.Slot()}

    def update(self, p, g, s):
        s.mean = self.beta * s.mean + (1 - self.beta) * (p - self.lr * g)
        return -self.lr * g

    def evaluate(self, p, s):
        mean = s.mean / (1 - self.beta**s.step)
        return mean * (ex.norm(p) / ex.norm(mean)) if self.rescale else mean


#: Its parts have different slots, and one of them works along axes.
MIXED = Partition(
    [Part(AlongAxes(weight_decay=0.1), min_rank=2), Part(AdamW(0.01), min_rank=1), NovoGrad()],
    clip=Clip(global_norm=2.0),
    schedule=Schedule("cosine", 9),
)
WITHOUT_SHAPES = [Signum(weight_decay=0.1), NovoGrad(), Everything(), Drift()]
OWN_RULES = [*WITHOUT_SHAPES, RowsAndColumns(), AlongAxes(), MIXED]
