"""The spec against the code: it names everything, and its tables hold the true values."""

import dataclasses
import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

from lion_core import SGD, Adam, Clip, Lion, NoDecay, Rule, Schedule
from lion_core._compile.schedule import _SINE
from lion_core._util.dtypes import to_numpy
from tests.support.own_rules import Signum
from tests.support.rules import BUILT_IN

DOCS = Path(__file__).parents[2] / "docs" / "reference"
PAGE = (DOCS / "spec.md").read_text(encoding="utf-8")
RULES_PAGE = (DOCS / "rules.md").read_text(encoding="utf-8")


def section(word, page=PAGE):
    """The text under the first heading with that word."""
    parts = re.split(r"^#+ (.*)\n", page, flags=re.MULTILINE)[1:]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return next(text for heading, text in pairs if re.search(rf"\b{word}\b", heading))


def table(text):
    """The rows of the one table in a text, each by column."""
    lines = [
        re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if line.startswith("|")
    ]
    head, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def defaults(rows):
    """From the names in the first column to the JSON in the column of defaults."""
    return {
        setting: json.loads(value)
        for row in rows
        for setting in quoted(next(iter(row.values())))
        for value in quoted(row["Default"])
    }


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_tables_give_every_setting_with_its_default(name):
    documented = defaults(table(section("Settings")) + table(section(name, RULES_PAGE)))
    assert {"rule": name, "version": 1, **documented} == BUILT_IN[name]()._to_dict()


def test_the_id_of_a_rule_that_is_not_among_the_first():
    assert Signum._id == 256 + zlib.crc32(b"tests.Signum") % (2**24 - 256)


def test_the_parts_of_a_recipe():
    schedule = json.loads(json.dumps(dataclasses.asdict(Schedule())))
    assert defaults(table(section("Schedules"))) == schedule
    assert json.loads(re.search(r"C = (\[.*?\])", PAGE, re.DOTALL)[1]) == _SINE
    for kind, heading in ((Clip, "Clipping"), (NoDecay, "Exclusions")):
        assert all(f"`{field.name}`" in section(heading) for field in dataclasses.fields(kind))


@pytest.mark.parametrize("row", table(section("Bytes")))
def test_the_bytes_per_parameter(row):
    settings = eval(f"dict({row['Settings'].strip('`')})")
    p = np.zeros(256, to_numpy(row["Parameter"]))
    for column, kind in {"No slot": SGD, "One slot": Lion, "Two slots": Adam}.items():
        slots = kind(**settings).init(p).slots.values()
        assert p.nbytes + sum(slot.nbytes for slot in slots) == p.size * int(row[column])


def test_the_json_example_is_a_rule():
    rule = Rule.from_json(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    assert rule.schedule == Schedule("cosine", 1000, warmup_steps=100)
