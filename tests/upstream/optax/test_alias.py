"""optax's own tests of its optimizers, from the installed package, run on `lion_jax.optax`."""

import re

import pytest
from optax._src import alias, alias_test

from lion_jax import optax
from lion_jax._drop_in.factories import factories
from tests.support.rules import BUILT_IN

OURS = {path.removeprefix("optax.") for path in factories(BUILT_IN)} & set(vars(alias))

# optax's own code may step in only for complex parameters, and for an injected `adafactor`.
pytestmark = pytest.mark.filterwarnings(
    "error:optax's own code(?!.* is complex| runs this adafactor.* static_args)"
)


@pytest.fixture(autouse=True)
def changed_import(monkeypatch):
    for name in OURS:
        monkeypatch.setattr(alias, name, getattr(optax, name))


class AliasTest(alias_test.AliasTest):
    """The cases of optimizers that we do not replace are left out."""


for method, arguments in alias_test.AliasTest._test_params_reprs.items():
    if re.search(r"opt_name='(\w+?)(_mom)?'", arguments)[1] not in OURS:
        setattr(AliasTest, method, None)
