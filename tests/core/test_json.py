"""A rule's JSON form."""

import json
import pickle

import pytest

from lion_core import Adam, AdamW, Clip, Lion, NoDecay, Rule, Schedule
from tests.support.rules import BUILT_IN

RECIPE = Lion(
    1 / 3,
    decay_scale="squared",
    schedule=Schedule("cosine", 100, warmup_steps=10, end=0.1),
    clip=Clip(global_norm=1),
    no_decay=NoDecay([r"größe\.\d"], max_rank=1),
    slot_dtype={"exp_avg": "bfloat16"},
)
DIALECT_RULES = [
    kind(like=like) for n, kind in BUILT_IN.items() for like in (None, *BUILT_IN[n].dialects)
]


def left_out(rule):
    return set() if rule.slot_dtype else {"rounding"}


@pytest.mark.parametrize("rule", [*DIALECT_RULES, RECIPE], ids=repr)
def test_a_round_trip_keeps_everything(rule):
    text = rule.to_json()
    loaded = Rule.from_json(text)
    assert (loaded, loaded.like, loaded.to_json()) == (rule, rule.like, text)
    first = [name for name, about in rule._settings().items() if not about.added]
    first += ["precision"] * (getattr(rule, "precision", None) == "bfloat16")
    assert json.loads(text).keys() == {"rule", "version", "like", *first} - left_out(rule)


def test_an_added_setting_is_written_once_it_is_used():
    rule = Adam(amsgrad=True, amsgrad_correction="before")
    assert Rule.from_json(rule.to_json()) == rule
    assert "amsgrad_correction" not in Adam(amsgrad=True).to_json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_bytes_in_any_unicode_encoding(encoding):
    text = json.dumps(json.loads(RECIPE.to_json()), ensure_ascii=False)
    assert Rule.from_json(text.encode(encoding)) == RECIPE


def test_text_with_a_byte_order_mark():
    assert Rule.from_json("\ufeff" + RECIPE.to_json()) == RECIPE


@pytest.mark.filterwarnings("ignore:in JSON")
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_missing_field_has_our_default_and_never_the_dialects(name):
    assert Rule.from_json(json.dumps({"rule": name})) == BUILT_IN[name]()
    for like in BUILT_IN[name].dialects:
        assert Rule.from_json(json.dumps({"rule": name, "like": like})) == BUILT_IN[name]()


@pytest.mark.filterwarnings("error")
def test_a_dialect_that_is_not_written_out_is_warned_of():
    with pytest.warns(UserWarning, match="only a label, so we use our own default for lr"):
        Rule.from_json('{"rule": "Lion", "like": "keras"}')
    Rule.from_json('{"rule": "Lion", "like": "keras", "lr": 0.5}')


def test_a_pickle_holds_no_cache_and_may_lack_a_newer_setting(monkeypatch):
    rule = AdamW(like="keras")
    fresh = pickle.dumps(rule)
    rule.init(1.0)
    assert pickle.dumps(rule) == fresh

    older = {name: value for name, value in rule.__getstate__().items() if name != "eps"}
    monkeypatch.setattr(AdamW, "__getstate__", lambda self: older)
    assert pickle.loads(pickle.dumps(rule)) == AdamW(like="keras", eps=AdamW().eps)


def test_a_missing_field_of_a_part_has_its_default():
    text = '{"rule": "Lion", "clip": {"norm": 2}, "schedule": {"warmup_steps": 3}}'
    assert Lion.from_json(text) == Lion(clip=Clip(norm=2), schedule=Schedule(warmup_steps=3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"rule": "Lion"', "not valid JSON"),
        (b'{"rule": "\xff"}', "not valid JSON"),
        pytest.param("[" * 100_000, "nested more than 16 levels deep", id="deep"),
        ("[]", "an object with a name"),
        ('{"lr": 1}', "an object with a name"),
        ('{"rule": "Tiger"}', "unknown rule 'Tiger'; the known ones are .*Lion"),
        ('{"rule": "Lion", "version": 2, "new": 1}', "version 2.*upgrade"),
        ('{"rule": "Lion", "version": true}', "version must be a whole number"),
        ('{"rule": "Lion", "clip": {"norm": 1, "norm": 2}}', "has 'norm' twice"),
        ('{"rule": "Lion", "eps": 1}', "Lion has no 'eps'; it has lr, betas"),
        ('{"rule": "Lion", "schedule": {"laps": 2}}', "schedule has no 'laps'"),
        ('{"rule": "Lion", "lr": NaN}', "lr must be finite"),
    ],
)
def test_bad_json_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Rule.from_json(text)


def test_a_rule_class_reads_only_its_own_json():
    with pytest.raises(ValueError, match="holds Lion, not Adam"):
        Adam.from_json(Lion().to_json())
