"""`lion-suite diff` on traces whose every value is planted. tests/porting has the real ports."""

import json

import numpy as np
import pytest

from conformance.tests.traces import RULE, cli, noise, recording, run
from lion_core import SGD, Adafactor, Adam, Lamb, Lion, Muon, NAdam, Schedule
from lion_core import extend as ex
from tests.support.own_rules import OWN_RULES, Drift, Everything, NovoGrad, RowsAndColumns, Signum


class RowsOnly(ex.Rule):
    slots = {"rows": ex.Slot(1.0, axes=(0,))}

    def update(self, p, g, s):
        s.rows *= 0.5
        return -self.lr * g * s.rows


@pytest.fixture
def diff(tmp_path, capsys):
    """Each side is the arguments of `run`."""

    def compare(a, b, *options):
        folders = [run(tmp_path / n, overwrite=True, **x) for n, x in (("a", a), ("b", b))]
        return cli(capsys, "diff", *folders, *options)

    return compare


def found(result):
    code, report = result
    assert code == report["exit_code"] == (report["verdict"] not in ("identical", "rounding"))
    return report["verdict"], report["step"], [each["name"] for each in report["settings"]]


def scaled(factor, steps, names="wb"):
    def alter(step, grads, state):
        for name in names if step in steps else ():
            grads[name] *= np.float32(factor)

    return alter


def test_equal_runs_are_identical(diff):
    code, report = diff({}, {}, "--json", "--identical")
    assert (code, report["version"], report["verdict"], report["drift"]) == (0, 1, "identical", 0)
    assert "The runs are identical in steps 1 to 6." in diff({}, {})[1]


@pytest.mark.parametrize(
    ("a", "b", "step", "setting"),
    [
        (Lion(), Lion(betas=(0.999, 0.99)), 2, "betas"),
        (RULE, Adam(0.01, eps=1e-3), 1, "eps"),
        (RULE, Lamb(0.01), 1, "rule"),
        (SGD(), SGD(momentum=0.9), 2, "momentum"),
        (SGD(), SGD(maximize=True), 1, "maximize"),
    ],
)
def test_the_setting_is_named_at_the_step_where_it_shows(diff, a, b, step, setting):
    assert found(diff({"rule": a}, {"rule": b}, "--json")) == ("formula", step, [setting])


@pytest.mark.parametrize("rule", [*OWN_RULES, NAdam()], ids=repr)
def test_any_rule_explains_its_own_run(diff, rule):
    code, report = diff({"rule": rule}, {"rule": rule, "start": 3}, "--json")
    assert (code, report["verdict"], report["notes"][1:]) == (0, "identical", [])


@pytest.mark.sampled
@pytest.mark.parametrize("stated", [True, False], ids=["stated", "fitted"])
@pytest.mark.parametrize(
    ("rule", "setting", "value"),
    [
        (Signum(), "beta", 0.5),
        (NovoGrad(), "betas", (0.9, 0.5)),
        (Everything(), "out", 0.7),
        (Everything(), "warmup", 3),
        (Everything(), "centered", False),
        (Drift(), "weight_decay", 0.1),
    ],
    ids=str,
)
def test_a_setting_of_a_users_rule_is_named(diff, rule, setting, value, stated):
    sides = {"shapes": {"w": (30, 20), "b": (20,)}, "steps": 8}
    other = {"rule": rule.replace(**{setting: value}), "stated": stated, **sides}
    verdict, _, settings = found(diff({"rule": rule, **sides}, other, "--json"))
    assert (verdict, settings) == ("formula", [setting])


@pytest.mark.parametrize(
    ("rule", "change"), [(Muon(), {"nesterov": False}), (Adafactor(), {"scale_parameter": False})]
)
def test_an_option_of_a_rule_that_reads_shapes_is_found_by_replay(diff, rule, change):
    sides = {"shapes": {"w": (12, 8)}, "steps": 4}
    other = {"rule": rule.replace(**change), "stated": False, **sides}
    verdict, _, settings = found(diff({"rule": rule, **sides}, other, "--json"))
    assert (verdict, settings) == ("formula", [*change])


@pytest.mark.parametrize(("rule", "slot"), [(NovoGrad(), "v"), (RowsAndColumns(), "rows")])
def test_a_resume_that_lost_a_small_slot(diff, rule, slot):
    def alter(step, grads, state):
        state.slots[slot]["w"][...] *= step != 4

    result = diff({"rule": rule}, {"rule": rule, "alter": alter, "start": 4}, "--json")
    assert found(result) == ("state", 4, [])


def test_small_slots_of_a_tensor_that_is_replayed_in_parts(diff):
    for rule in (NAdam(), RowsOnly()):
        sides = {"rule": rule, "shapes": {"w": (300, 120)}, "steps": 2}
        assert diff(sides, sides, "--json")[1]["notes"] == []


@pytest.mark.parametrize("start", [1, 3])
def test_an_option_counts_only_once_it_has_an_effect(diff, start):
    def sides(schedule):
        rules = (SGD(momentum=0.9, lr_in_buffer=x, schedule=schedule) for x in (False, True))
        return [{"rule": rule, "start": start} for rule in rules]

    code, report = diff(*sides(None), "--json")
    assert (code, report["verdict"]) == (0, "rounding")
    assert "lr_in_buffer" in report["notes"][0]
    drop = Schedule("piecewise", boundaries=(4,), factors=(0.1,))
    assert found(diff(*sides(drop), "--json")) == ("formula", 5, ["lr_in_buffer"])


def test_a_fault_at_the_end_of_a_large_tensor_is_seen(diff):
    def alter(step, grads, state):
        state.slots["momentum_buffer"]["w"][-1] += step == 2

    sides = {"rule": SGD(momentum=0.9), "shapes": {"w": (70_001,)}, "steps": 2}
    code, text = diff(sides, {**sides, "alter": alter})
    assert code == 1
    assert "step 2" in text
    assert "B moved w[70000]" in text


def test_gradients_of_another_scale(diff):
    code, text = diff({}, {"alter": scaled(4, range(3, 7))})
    assert code == 1
    assert "diverge at step 3" in text
    assert "B's gradients are 4 times A's" in text


def test_a_brief_gap_in_some_gradients_is_rounding_but_a_lasting_one_is_not(diff):
    def kink(step, grads, state):
        grads["w"][0] *= np.float32(1.05 if step == 2 else 1)

    rule = {"rule": Adam(1e-4)}
    code, report = diff(rule, {**rule, "alter": kink}, "--json")
    assert (code, report["verdict"]) == (0, "rounding")
    gross = {**rule, "alter": scaled(2, [2], "w")}
    assert found(diff(rule, gross, "--json")) == ("gradients", 2, [])
    lasting = {**rule, "alter": scaled(1.02, range(2, 7), "w")}
    assert found(diff(rule, lasting, "--json")) == ("gradients", 2, [])
    assert diff(rule, lasting, "--tolerance", 0.05)[0] == 0


def test_nan_is_blamed_on_its_side_and_is_no_agreement_on_both(diff):
    broken = {"alter": scaled(np.nan, [4], "b")}
    report = diff(broken, {}, "--json")[1]
    assert (report["step"], report["tensor"], report["side"]) == (4, "b", "A")
    assert found(diff(broken, broken, "--json")) == ("nonfinite", 4, [])


def observing(x=1.0, hidden=1.0, loss=1.0):
    """Gradients that differ, with sketches in which these have been multiplied."""

    def observe(trace, step):
        batch = noise(step)["w"]
        outputs = {"first": batch * 2, "second": np.tanh(batch) * np.float32(hidden)}
        trace.observe(batch * np.float32(x), outputs["second"].sum(0), 3.0 * loss, outputs)

    def alter(step, grads, state):
        grads.update(noise(9) if (x, hidden, loss) != (1, 1, 1) else {})

    return {"observe": observe, "alter": alter}


@pytest.mark.parametrize(
    ("change", "part", "layer"),
    [("x", "data", None), ("hidden", "model", "second"), ("loss", "loss", None)],
)
def test_one_call_gives_any_run_sketches(diff, change, part, layer):
    report = diff(observing(), observing(**{change: 1.5}), "--json")[1]
    assert (report["verdict"], report["part"], report["layer"]) == ("gradients", part, layer)
    report = diff({}, observing(**{change: 1.5}), "--json")[1]
    assert (report["verdict"], report["part"], report["layer"]) == ("gradients", None, None)


@pytest.mark.slow
def test_tensors_too_large_to_replay_whole_are_compared_by_their_settings(diff):
    sides = {"rule": Lamb(0.01), "shapes": {"w": (2**21 + 1,)}, "steps": 1}
    code, text = diff(sides, {**sides, "rule": Lamb(0.02)})
    assert (code, "lr is 0.01 in A and 0.02 in B" in text) == (1, True)


def test_a_resume_that_lost_its_slots(diff):
    def alter(step, grads, state):
        state.slots["exp_avg"]["w"][...] *= step != 4

    assert found(diff({}, {"alter": alter, "start": 4}, "--json")) == ("state", 4, [])


def test_runs_that_diverged_before_their_windows(diff):
    sides = {"rule": SGD(0.1), "last": 2}
    result = diff(sides, {**sides, "alter": scaled(-1, [2])}, "--json")
    assert found(result) == ("earlier", 5, [])


def test_without_any_rule_updates_are_compared_and_both_rules_fitted(diff):
    a = {"rule": SGD(0.1, momentum=0.9), "stated": False, "steps": 10}
    code, report = diff(a, a, "--json")
    assert code == 0
    assert "compared directly" in report["notes"][0]
    b = {**a, "rule": SGD(0.1, momentum=0.8)}
    assert found(diff(a, b, "--json")) == ("formula", 2, ["momentum"])
    assert found(diff(a, {**a, "rule": SGD(0.2, momentum=0.9)}, "--json")) == (
        "schedule",
        1,
        ["lr"],
    )


def test_a_tensor_that_only_one_side_trains(diff):
    fewer = {"view": lambda arrays: {"w": arrays["w"]}}
    for sides in (({}, fewer), (fewer, {})):
        report = diff(*sides, "--json")[1]
        assert (report["verdict"], report["tensor"]) == ("weights", "b")


def test_split_tensors_need_a_mapping(diff, tmp_path):
    split = {"view": lambda x: {"q": x["w"][:2].T, "kv": x["w"][2:].T, "bias": x["b"]}}
    code, error = diff({}, split)
    assert code == 2
    assert "--mapping" in error
    mapping = tmp_path / "mapping.json"
    mapping.write_text(
        json.dumps({"w": {"from": ["q", "kv"], "concatenate": 1, "transpose": [1, 0]}})
    )
    report = diff({}, split, "--json", "--mapping", mapping)[1]
    assert (report["verdict"], report["pairs"]) == ("identical", {"w": ["q", "kv"], "b": ["bias"]})


def test_one_pattern_serves_whichever_run_is_first(diff, tmp_path):
    fused = {"view": lambda x: {"qk.weight": x["w"], "b": x["b"]}}
    split = {"view": lambda x: {"q/kernel": x["w"][:2].T, "k/kernel": x["w"][2:].T, "b": x["b"]}}
    mapping = tmp_path / "mapping.json"
    mapping.write_text('{"{q,k}/*": "qk.*"}')
    for sides in ((fused, split), (split, fused)):
        assert diff(*sides, "--json", "--mapping", mapping)[1]["verdict"] == "identical"


def test_what_cannot_be_compared(diff, tmp_path, capsys):
    assert "no step in common" in diff({"stop": 2}, {"start": 3})[1]
    assert "--tolerance" in diff({}, {}, "--tolerance", "nan")[1]
    assert ".png" in diff({}, {}, "--plot", tmp_path / "plot.doc")[1]
    recording(tmp_path / "empty")
    assert "holds no step" in cli(capsys, "diff", tmp_path / "a", tmp_path / "empty")[1]
    assert "does not exist" in cli(capsys, "diff", tmp_path / "a", tmp_path / "none")[1]


def test_the_plot_shows_names_as_text(diff, tmp_path):
    name = r"$\nonsense{$ and $x$"
    sides = {"view": lambda arrays: {name: arrays["w"], "b": arrays["b"]}}
    path = tmp_path / "plot.svg"
    assert diff(sides, {**sides, "rule": Adam(0.02)}, "--plot", path)[0] == 1
    assert f"<!-- {name} -->" in path.read_text()
