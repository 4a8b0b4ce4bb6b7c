"""What XLA needs on an accelerator to reach the CPU's values, under TensorFlow or JAX."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from lion_core._backend import Ops, name_of, wide_quotient, wide_root


class XlaOps(Ops):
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

    def quotient(self, a: Any, b: Any) -> Any:
        return wide_quotient(self.cast, a, b) if self._is_approximate(a) else a / b

    def sqrt(self, x: Any) -> Any:
        return wide_root(self.cast, self.root, x) if self._is_approximate(x) else self.root(x)

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        """A loop compiles faster, but on an accelerator each of its turns launches kernels."""
        fold = self.loop_over_bits if self.platform == "cpu" else super().fold_bits
        return fold(count, start, body)

    def _is_approximate(self, x: Any) -> bool:
        return self.platform == "gpu" and name_of(x.dtype) == "float32"
