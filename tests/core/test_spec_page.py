"""docs/spec.md against the code: it names everything, and its tables hold the true values."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest

from lion_core import SGD, Adam, Clip, Lion, NoDecay, Rule, Schedule
from lion_core._ir.dtypes import to_numpy
from lion_core._rule import RULES
from lion_core._schedule import _SINE

PAGE = (Path(__file__).parents[2] / "docs" / "spec.md").read_text(encoding="utf-8")


def section(word):
    """The text under the first heading with that word."""
    parts = re.split(r"^#+ (.*)\n", PAGE, flags=re.MULTILINE)[1:]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return next(text for heading, text in pairs if re.search(rf"\b{word}\b", heading))


def table(text):
    """The rows of the one table in a text, each by column."""
    lines = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    head, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def defaults(rows, name=None):
    """From the names in the first column to the JSON in that rule's column of defaults."""
    return {
        setting: json.loads(value)
        for row in rows
        for setting in quoted(next(iter(row.values())))
        for value in quoted(row.get(name, row.get("Default")))
    }


@pytest.mark.parametrize("name", RULES)
def test_the_tables_give_every_setting_with_its_default(name):
    documented = defaults(table(section("Settings")) + table(section(name)), name)
    assert {"rule": name, "version": 1, **documented} == json.loads(RULES[name]().to_json())


@pytest.mark.parametrize("name", RULES)
def test_the_tables_give_every_value_of_every_switch(name):
    rows = table(section("Settings")) + table(section(name))
    for setting, about in RULES[name]._settings().items():
        cells = " ".join(row["Values"] for row in rows if setting in quoted(row["Setting"]))
        for value in getattr(about.check, "choices", ()):
            assert f'`"{value}"`' in cells, setting


@pytest.mark.parametrize("name", RULES)
def test_the_table_of_rules_gives_the_id_and_every_slot_in_order(name):
    (row,) = (row for row in table(section("The rules")) if row["Rule"] == name)
    kind = RULES[name]
    flags = {key: True for key, about in kind._settings().items() if about.default is False}
    terms = {key: 0.5 for key, about in kind._settings().items() if about.term}
    assert (int(row["Id"]), quoted(row["Slots"])) == (kind._id, [*kind(**flags, **terms)._slots()])


def test_the_parts_of_a_recipe():
    schedule = json.loads(json.dumps(dataclasses.asdict(Schedule())))
    assert defaults(table(section("Schedules"))) == schedule
    assert json.loads(re.search(r"C = (\[.*?\])", PAGE, re.DOTALL)[1]) == _SINE
    for kind, heading in ((Clip, "Clipping"), (NoDecay, "Exclusions")):
        assert all(f"`{field.name}`" in section(heading) for field in dataclasses.fields(kind))


@pytest.mark.parametrize("row", table(section("Bytes")))
def test_the_bytes_per_parameter(row):
    settings = eval(f"dict({row['Settings'].strip('`')})")
    p = np.zeros(1, to_numpy(row["Parameter"]))
    for column, kind in {"No slot": SGD, "One slot": Lion, "Two slots": Adam}.items():
        slots = kind(**settings).init(p).slots.values()
        assert p.nbytes + sum(slot.nbytes for slot in slots) == int(row[column])


def test_the_json_example_is_a_rule():
    rule = Rule.from_json(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    assert rule.schedule == Schedule("cosine", 1000, warmup_steps=100)
