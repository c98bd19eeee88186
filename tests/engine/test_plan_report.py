"""The printed plan, its picture, and the size that it gives for a checkpoint."""

import copy
import re

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from models import workload
from torch import nn

import firmstep
from engine.plans import Planner
from support.programs import Draft

HOSTILE = "\x1b[2J$\\frac$<b>\n"
SETTINGS = [
    {"optimizer": optimizer, "state_dtype": dtype, **more}
    for dtype in ("float32", "bfloat16", "int8")
    for optimizer, more in [
        ("adamw", {}),
        ("adam", {"amsgrad": True}),
        ("sgd", {}),
        ("sgd", {"momentum": 0.9, "accumulate": 2}),
    ]
]


@pytest.fixture(scope="module")
def planner():
    return Planner(*workload("motion"))


@pytest.fixture(scope="module")
def tight(planner):
    return planner.plan("512KiB")


def with_notes(program, path, **changes):
    draft = Draft(data=program.image.data)
    draft.notes = {"settings": draft.notes["settings"], **changes}
    return firmstep.load_program(draft.save(path))


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda s: "-".join(map(str, s.values())))
def test_the_sizes_are_those_of_a_real_session(planner, settings, tmp_path):
    program = planner.plan(**settings)
    plan = program.plan
    assert sum(plan.parts.values()) == plan.nbytes and min(plan.parts.values()) > 0
    assert plan.parts["names, shapes and padding"] < plan.nbytes / 100
    with pytest.raises(firmstep.MemoryAllocationFailed):
        program.session(arena=bytearray(plan.nbytes - 1))
    session = program.session(arena=bytearray(plan.nbytes))
    for _ in range(2):
        session.train_step(*planner.batch)
    session.optimizer.save(tmp_path / "run.fstep")
    assert (tmp_path / "run.fstep").stat().st_size == plan.checkpoint_bytes


def test_a_c_folder_gives_the_checkpoint_size_for_its_own_settings(planner, tight, tmp_path):
    settings = {"optimizer": "sgd", "momentum": 0.9, "state_dtype": "int8"}
    tight.save_c_folder(tmp_path, **settings)
    expected = planner.plan(**settings).plan.checkpoint_bytes
    assert f"CHECKPOINT_BYTES {expected}\n" in (tmp_path / "include/firmstep_model.h").read_text()


def test_the_printed_parts_add_up_and_the_recomputed_layers_are_named(tight):
    text = str(tight.plan)
    table = re.findall(r"^  (\S.*?) +([\d,]+) B ", text.split("By layer")[0], re.MULTILINE)
    sizes = {name: int(number.replace(",", "")) for name, number in table}
    assert sizes.pop("total") == sum(sizes.values()) == tight.plan.nbytes
    assert sizes["weights"] == sizes["gradients"] == 4 * 8532
    assert re.search(r"Recomputed: .*Conv1d.*, for about [1-9]\d*% more work", text)


def test_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(40, 30))
    program = firmstep.compile(model, (torch.randn(9, 40), torch.randn(9, 30)), loss="mse")
    facts = copy.deepcopy(program.image.notes["plan"])
    facts |= {"weights by layer": {HOSTILE: 1}, "recomputed layers": [HOSTILE], "blocks": []}
    facts["blocks"].append(("slices", 0, 2000, 0, len(facts["stage times"]), HOSTILE))
    for plan in (program.plan, with_notes(program, tmp_path / "odd.fprog", plan=facts).plan):
        assert "frac" in str(plan) and str(plan).replace("\n", "").isprintable()
    plan.plot(tmp_path / "plan.svg")
    assert "$\\\\frac$&lt;b&gt;" in (tmp_path / "plan.svg").read_text()


ODD = {
    "weights by layer": [None, [], {"a": "b"}, {"a": -1}, {"a": 10**400}],
    "activations by layer": [{"a": 0.5}],
    "recomputed layers": [3, [3], {}],
    "extra work": ["much", float("nan"), None],
    "stage times": [7, [], ["x"]],
    "blocks": [
        [[]],
        [["other", 0, 1, 0, 0]],
        [["slices", 0, 1, 0, 999]],
        [["slices", 0, 1, 0, 0, 1]],
    ],
}


def test_odd_notes_give_an_error_that_names_the_file(tight, tmp_path):
    facts = tight.image.notes["plan"] | {"blocks": tight.image.notes["plan"]["blocks"][-1:]}
    odd = [facts | {key: value} for key, values in ODD.items() for value in values]
    for notes in (7, "x", [1], {}, *odd):
        with pytest.raises(firmstep.InvalidExternalData, match=r"odd\.fprog is corrupt"):
            with_notes(tight, tmp_path / "odd.fprog", plan=notes)


def test_without_notes_there_is_a_table_but_no_picture(tight, tmp_path):
    plan = with_notes(tight, tmp_path / "bare.fprog").plan
    assert "total" in str(plan)
    with pytest.raises(firmstep.InvalidArgument, match="no notes"):
        plan.plot(tmp_path / "plan.png")


def test_the_picture_gives_each_kind_its_share(tight, tmp_path):
    tight.plan.plot(tmp_path / "plan.png")
    pixels = np.rint(imread(tmp_path / "plan.png")[..., :3] * 255)
    grey, blue = ((pixels == rgb).all(-1).sum() for rgb in ((201, 204, 210), (141, 187, 232)))
    facts, parts = tight.image.notes["plan"], tight.plan.parts
    times = np.array(facts["stage times"]) / sum(facts["stage times"])
    blocks = (block for block in facts["blocks"] if block[0] == "activations")
    area = sum(
        4 * size * 0.95 * times[first : last + 1].sum() for _, _, size, first, last, _ in blocks
    )
    assert blue / grey == pytest.approx(area / (parts["weights"] + parts["moments"]), rel=0.25)
    with pytest.raises(firmstep.InvalidArgument, match="ends in"):
        tight.plan.plot(tmp_path / "plan.fprog")
