"""The built-in rules, by the tensors that they take."""

from lion_core._compile.tracing import reads_shapes
from lion_core._define.registry import BUILT_IN

#: All but Muon, which takes matrices alone.
ANY_SHAPE = {name: kind for name, kind in BUILT_IN.items() if name != "Muon"}
#: Those that do not work along axes. They take complex tensors too, and one program serves all.
SHAPELESS = {name: kind for name, kind in BUILT_IN.items() if not reads_shapes(kind())}
