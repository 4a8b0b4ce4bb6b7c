"""Snapshot files: the one that every version must open, lower precision, and damaged ones."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, int4

from lion_core import AdamW, Clip, Schedule, Snapshot
from lion_core._files import container
from lion_core._util import progress
from lion_porting.snapshot import Averages, LossScale, Reading, Run
from tests.support.identical import assert_identical

#: Never write this file again: it stands for the files that users have.
FIXTURE = Path(__file__).parents[1] / "fixtures" / "snapshot-v1.safetensors"

RULE = AdamW(
    lr=0.01,
    weight_decay=0.1,
    like="torch",
    schedule=Schedule("cosine", 100, warmup_steps=10),
    clip=Clip(global_norm=1.0),
    no_decay=["bias"],
)
SCHEDULER = {"steps": 2, "plateau": {"best": 0.5, "num_bad_epochs": 1, "cooldown_counter": 0}}
TENSORS = {
    "fc.weight": Reading(
        RULE,
        7,
        np.float32([[1, 2, 3], [4, 5, 6]]),
        {
            "exp_avg": np.float32([[-1, 0, 1], [0.5, 0.25, -0.125]]),
            "exp_avg_sq": np.float32([[1, 2, 4], [8, 1e-9, 1.001]]),
        },
    ),
    "fc.bias": Reading(
        RULE.replace(weight_decay=0.0),
        5,
        np.array([1.5, -2], bfloat16),
        {
            "exp_avg": np.float32([3, -3]),
            "exp_avg_sq": np.float32([9, 1e5]),
            "carry": np.int16([-32768, 5]),
        },
    ),
    "phase": Reading(
        RULE.replace(lr=0.5),
        7,
        np.array(1 + 2j, np.complex64),
        {"exp_avg": np.array(3 - 4j, np.complex64), "exp_avg_sq": np.array(9 + 16j, np.complex64)},
    ),
}


def fresh():
    return Run("torch", 7, TENSORS, {}, dict.fromkeys(TENSORS), {}, SCHEDULER).snapshot(RULE)


def assert_holds_everything(snap):
    assert (snap.rule, snap.rule.like, snap.count) == (RULE, "torch", 7)
    header = snap._header
    assert (header.framework, header.scheduled, header.scheduler) == ("torch", True, SCHEDULER)
    assert list(snap.weights) == list(TENSORS)
    for name, (rule, step, weight, slots) in TENSORS.items():
        assert snap._tensors[name] == (rule.replace(no_decay=None), step, tuple(slots))
        assert_identical(snap.weights[name], weight)
        for slot, array in slots.items():
            assert_identical(snap._slot(slot)[name], array)


def test_only_a_file_with_untrained_tensors_needs_version_2(tmp_path):
    path, statistics = tmp_path / "run.safetensors", {"bn.running_var": np.float32([33, 44])}
    scheduled = {"fc.bias": (0.5, Schedule("linear", 9))}
    for version, untrained in ((1, {}), (2, statistics)):
        more = {"schedules": scheduled, "untrained": untrained}
        Run("torch", 7, TENSORS, **more).snapshot(RULE).save(path)
        assert container.File(path).header["version"] == version
        np.testing.assert_equal(dict(Snapshot.load(path).untrained), untrained)
        assert Snapshot.load(path)._header.schedules == scheduled
    path.write_bytes(path.read_bytes().replace(np.float32([33, 44]).tobytes(), bytes(8)))
    with pytest.raises(ValueError, match=r"running_var' is damaged"):
        Snapshot.load(path)


UNTRAINED = {
    "bn.num_batches_tracked": np.array(2**40 + 1),
    "mask": np.array([True, False]),
    "inv_freq": np.float32([1, 0.5]),
}
COMPANIONS = {
    "loss_scale": LossScale(1024.0, 3, 2000, 2.0, 0.5),
    "averages": Averages({"fc.weight": np.float32([[6, 5, 4], [3, 2, 1]])}, 4, 0.75, True),
    "transient": ("inv_freq",),
}


def newest(**changes):
    more = {"untrained": UNTRAINED, **COMPANIONS, **changes}
    return Run("torch", 7, TENSORS, base_lrs=dict.fromkeys(TENSORS), scheduler=SCHEDULER, **more)


def test_the_file_of_version_3_opens_with_all_its_content(tmp_path):
    newest().snapshot(RULE).save(tmp_path / "new")
    for path in (FIXTURE.with_name("snapshot-v3.safetensors"), tmp_path / "new"):
        assert container.File(path).header["version"] == 3
        assert_holds_everything(snap := Snapshot.load(path))
        for name, array in UNTRAINED.items():
            np.testing.assert_array_equal(snap.untrained[name], array, strict=True)
        assert snap.averages["fc.weight"].tolist() == [[6, 5, 4], [3, 2, 1]]
        assert (snap.loss_scale, snap._header.loss_scale) == (1024, (1024, 3, 2000, 2, 0.5))
        assert (snap._header.averages[1:], snap._header.transient) == (
            (4, 0.75, True),
            ("inv_freq",),
        )


def test_a_dtype_that_the_file_lacks_is_widened_or_refused():
    narrow = {"scale": np.array([0.5, 448], float8_e4m3fn), "codes": np.array([-8, 7], int4)}
    held = newest(untrained=narrow, transient=()).snapshot(RULE).untrained
    assert (held["scale"].tolist(), held["codes"].tolist()) == ([0.5, 448], [-8, 7])
    with pytest.raises(TypeError, match="'words' has dtype <U1"):
        newest(untrained={"words": np.array(["a"])}).snapshot(RULE)


NEWEST_FAULTS = {
    "loss_scale.scale": lambda h, t: h["loss_scale"].pop("scale"),
    "loss_scale.finite_steps": lambda h, t: h["loss_scale"].update(finite_steps=-1),
    "averages.decay": lambda h, t: h["averages"].update(decay=2),
    "need their count": lambda h, t: h["averages"].update(count=None),
    "'averages/mask' is missing": lambda h, t: h["averages"]["tensors"].append("mask"),
    "average of 'fc.weight' has shape": lambda h, t: t.update(
        {"averages/fc.weight": t["averages/fc.weight"].ravel()}
    ),
}


@pytest.mark.parametrize("message", NEWEST_FAULTS)
def test_an_unsound_loss_scale_or_average_is_refused(message, tmp_path):
    file = container.File(FIXTURE.with_name("snapshot-v3.safetensors"))
    header, tensors = file.header, dict(file)
    NEWEST_FAULTS[message](header, tensors)
    container.write(tmp_path / "run", "snapshot", header, tensors, version=3)
    with pytest.raises(ValueError, match=f"run is not a sound snapshot: .*{message}"):
        Snapshot.load(tmp_path / "run")


def test_the_file_of_version_2_opens_with_all_its_content():
    assert_holds_everything(snap := Snapshot.load(FIXTURE.with_name("snapshot-v2.safetensors")))
    assert snap.untrained["bn.running_var"].tolist() == [33, 44]
    assert snap._header.schedules == {"fc.bias": (0.5, Schedule("linear", 9))}


def test_the_file_of_version_1_opens_with_all_its_content():
    assert_holds_everything(Snapshot.load(FIXTURE))


def test_saving_keeps_everything_even_over_the_file_that_is_open(tmp_path):
    path = tmp_path / "run.safetensors"
    fresh().save(path)
    written, snap = path.read_bytes(), Snapshot.load(path)
    snap.save(path)
    assert_holds_everything(snap)
    assert path.read_bytes() == written


def test_slots_are_lowered_on_request_and_nothing_else_is(tmp_path):
    fresh().save(tmp_path / "all", slot_dtype="bfloat16")
    snap = Snapshot.load(tmp_path / "all")
    expected = TENSORS["fc.weight"].slots["exp_avg_sq"].astype(bfloat16)
    assert_identical(snap._slot("exp_avg_sq")["fc.weight"], expected)
    assert_identical(snap._slot("carry")["fc.bias"], TENSORS["fc.bias"].slots["carry"])
    assert snap._slot("exp_avg")["phase"].dtype == np.complex64
    assert snap.weights["fc.weight"].dtype == np.float32

    fresh().save(tmp_path / "one", slot_dtype={"exp_avg": np.float16})
    snap = Snapshot.load(tmp_path / "one")
    assert [snap._slot(s)["fc.weight"].dtype for s in RULE.slots] == [np.float16, np.float32]


def test_a_precision_that_cannot_hold_the_slots_is_refused_or_warned_of(tmp_path):
    with pytest.raises(
        ValueError, match=r"'slots/exp_avg_sq/fc.bias' has values beyond .* float16"
    ):
        fresh().save(tmp_path / "run", slot_dtype="float16")
    with pytest.raises(ValueError, match="has no 'mu'"):
        fresh().save(tmp_path / "run", slot_dtype={"mu": "float16"})
    with pytest.raises(TypeError, match="slot_dtype must be"):
        fresh().save(tmp_path / "run", slot_dtype="uint8")
    assert not list(tmp_path.iterdir())
    snap = Run("jax", 7, {"w": TENSORS["fc.weight"]}).snapshot(RULE)
    with pytest.warns(UserWarning, match="rounds values in 'slots/exp_avg_sq/w' to 0"):
        snap.save(tmp_path / "run", slot_dtype="float16")


def test_a_flipped_bit_and_a_short_file_are_noticed(tmp_path):
    data = FIXTURE.read_bytes()
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data[:-1]):
        (tmp_path / "run").write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            Snapshot.load(tmp_path / "run")


SLOT = "slots/exp_avg/fc.weight"
FAULTS = {
    "'rule' is missing": lambda h, t: h.pop("rule"),
    "'count' in its header is a str": lambda h, t: h.update(count="7"),
    "count must be a whole number": lambda h, t: h.update(count=-1),
    "lists no tensor": lambda h, t: h.update(tensors=[]),
    "'name' is missing": lambda h, t: h.update(tensors=[3]),
    "lists 'fc.weight' twice": lambda h, t: h["tensors"].append(h["tensors"][0]),
    "the step of 'fc.weight'": lambda h, t: h["tensors"][0].update(step=2**40),
    "lr must be finite": lambda h, t: h["tensors"][0].update(overrides={"lr": -1}),
    "its AdamW needs": lambda h, t: h["tensors"][0].update(slots=[["exp_avg"]]),
    "'fc.weight' has the slots": lambda h, t: h["tensors"][0]["slots"].append("carry"),
    "'steps' is missing": lambda h, t: h.update(scheduler={}),
    "'best' is missing": lambda h, t: h["scheduler"].update(plateau=None),
    f"'{SLOT}' is missing": lambda h, t: t.pop(SLOT),
    "does not list 'stray'": lambda h, t: t.update(stray=t[SLOT]),
    r"has shape \(3, 2\)": lambda h, t: t.update({SLOT: t[SLOT].reshape(3, 2)}),
    "has dtype int32": lambda h, t: t.update({SLOT: t[SLOT].view(np.int32)}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_file_that_contradicts_itself_is_refused(message, tmp_path):
    file = container.File(FIXTURE)
    header, tensors = file.header, dict(file)
    FAULTS[message](header, tensors)
    container.write(tmp_path / "run", "snapshot", header, tensors)
    with pytest.raises(ValueError, match=f"run is not a sound snapshot: .*{message}"):
        Snapshot.load(tmp_path / "run")


def test_another_writer_may_add_fields_and_leave_the_point_out_of_a_number(tmp_path):
    file = container.File(FIXTURE)
    file.header["scheduler"]["plateau"]["best"] = 2
    container.write(tmp_path / "run", "snapshot", {**file.header, "writer": "mine"}, file)
    assert Snapshot.load(tmp_path / "run")._header.scheduler["plateau"]["best"] == 2


def test_only_long_work_shows_progress(capsys, monkeypatch):
    Snapshot.load(FIXTURE)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "PATIENCE", 0.0)
    Snapshot.load(FIXTURE)
    assert capsys.readouterr().err.endswith("lion-suite: checking the file: 3 of 3\n")


ODD = "\x1b[2J\n" * 10**4
ODD_HEADERS = {
    "twice": lambda h: h.update(tensors=[h["tensors"][0] | {"name": ODD}] * 2),
    "is missing": lambda h: h["tensors"][0].update(name=ODD),
    "its AdamW needs": lambda h: h["tensors"][0].update(slots=[ODD]),
    "unknown rule": lambda h: h["rule"].update(rule=ODD),
    "lr": lambda h: h["rule"].update(lr=10**2000),
    "more tensors": lambda h: h["tensors"].extend([0] * 100),
    "the limit is 256": lambda h: h.update(forecasts=[{"lrs": [[1, 0.5]] * 257}]),
    "a forecast's lr": lambda h: h.update(forecasts=[{"lrs": [[1, ODD]]}]),
}


@pytest.mark.parametrize("message", ODD_HEADERS)
def test_a_refusal_is_one_short_line_of_text(message, tmp_path):
    file = container.File(FIXTURE)
    ODD_HEADERS[message](file.header)
    container.write(tmp_path / "run", "snapshot", file.header, file)
    with pytest.raises(ValueError, match=f"(not a sound snapshot|here): .*{message}") as caught:
        Snapshot.load(tmp_path / "run")
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 1000


def test_a_snapshot_shows_as_short_text_whatever_its_file_says(tmp_path):
    snap = Run(ODD, 7, {ODD: TENSORS["phase"]}).snapshot(RULE)
    for shown in (repr(snap), repr(snap.weights)):
        assert shown.isprintable()
        assert len(shown) < 1000
