"""`torch.optim`, in which each optimizer that has a rule takes that rule's step.

    from lion_torch import optim  # In place of: from torch import optim

Those are subclasses of torch's, with its arguments, defaults and state. Every other name is torch's
own object. `__init__.pyi` has the signatures.
"""

from .._drop_in.namespace import mirror as _mirror

_mirror(globals())
