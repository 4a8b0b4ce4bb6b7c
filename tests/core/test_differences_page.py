"""docs/differences.md is what its generator writes."""

from tools import differences


def test_the_page_is_not_stale():
    current = differences.PAGE.read_text(encoding="utf-8")
    assert current == differences.page(), "run `python tools/differences.py`"
