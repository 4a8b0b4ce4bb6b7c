"""What XLA needs on an accelerator to reach the CPU's values, under TensorFlow or JAX."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from lion_core._backend import Ops, name_of


class XlaOps(Ops):
    """On a GPU, XLA's float32 division and root are approximate.

    Those of float64 are not, and rounding their result again gives the correctly rounded float32.
    """

    guarded = True

    @cached_property
    @abstractmethod
    def platform(self) -> str | None:
        """What XLA compiles for, such as "cpu" or "gpu". None where there is no XLA."""

    @abstractmethod
    def root(self, x: Any) -> Any:
        """The platform's own square root."""

    @abstractmethod
    def loop_over_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        """`fold_bits` as a loop."""

    def divide(self, a: Any, b: Any) -> Any:
        return self._correctly_rounded(super().divide, a, b)

    def sqrt(self, x: Any) -> Any:
        return self._correctly_rounded(self.root, x)

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        """A loop compiles faster, but on an accelerator each of its turns launches kernels."""
        fold = self.loop_over_bits if self.platform == "cpu" else super().fold_bits
        return fold(count, start, body)

    def _correctly_rounded(self, operation: Callable[..., Any], *operands: Any) -> Any:
        if self.platform != "gpu" or name_of(operands[0].dtype) != "float32":
            return operation(*operands)
        return self.cast(operation(*(self.cast(x, "float64") for x in operands)), "float32")
