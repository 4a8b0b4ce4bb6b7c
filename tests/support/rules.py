"""The built-in rules, by the tensors that they take."""

import lion_core
from lion_core import Partition, Rule

_PUBLIC = {name: vars(lion_core).get(name) for name in lion_core.__all__}
BUILT_IN = {
    name: kind
    for name, kind in _PUBLIC.items()
    if isinstance(kind, type) and issubclass(kind, Rule) and kind not in (Rule, Partition)
}
#: All but Muon, which takes matrices alone.
ANY_SHAPE = {name: kind for name, kind in BUILT_IN.items() if name != "Muon"}
#: Those that do not work along axes. They take complex tensors too, and one program serves all.
SHAPELESS = {name: kind for name, kind in ANY_SHAPE.items() if name != "Adafactor"}
