"""Saving and loading programs, and what becomes of a file that is not as it was saved."""

import os
import shutil

import numpy as np
import pytest

import firmstep
from firmstep import InvalidArgument, InvalidExternalData, InvalidState
from firmstep.lowlevel import ffi, lib
from support.interrupts import in_child
from support.programs import PATHS, Draft, refused, snapshot, stored, tagger_data

GOOD = PATHS[0].read_bytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.fprog"


def assert_refused(path, message):
    with pytest.raises(InvalidExternalData, match=message) as failure:
        firmstep.load_program(path)
    assert str(path) in str(failure.value)


def test_a_program_saves_as_it_was_loaded_whatever_its_sessions_do(path):
    program = stored()
    program.session().train_step(*tagger_data(8))
    program.save(path)
    assert path.read_bytes() == GOOD


def test_a_saved_module_goes_on_with_its_weights_statistics_and_dropout(path):
    session = stored().session(optimizer="sgd", lr=0.1)
    session.fit(*tagger_data(24))
    session.module.save(path)
    second = firmstep.load_program(path).session(optimizer="sgd", lr=0.1)
    assert second.train_step(*tagger_data(8)) == session.train_step(*tagger_data(8))
    for part in ("parameters", "buffers"):
        np.testing.assert_equal(*(dict(getattr(s.module, part)) for s in (session, second)))


@pytest.mark.parametrize("ruin", [np.nan, np.inf, -np.inf])
def test_ruined_weights_never_replace_a_good_program(path, ruin):
    path.write_bytes(GOOD)
    module = stored().session().module
    module.parameters["head.weight"][3, 7] = ruin
    with pytest.raises(InvalidExternalData, match=r"'head\.weight' holds NaN or infinity"):
        module.save(path)
    assert (path.read_bytes(), [*path.parent.iterdir()]) == (GOOD, [path])


def test_programs_and_checkpoints_are_not_taken_for_each_other(path, tmp_path):
    session, checkpoint = stored().session(), tmp_path / "run.fstep"
    session.optimizer.save(checkpoint)
    session.module.save(path)
    assert_refused(checkpoint, "is a firmstep checkpoint, not a firmstep program")
    with pytest.raises(InvalidExternalData, match="a firmstep program"):
        session.optimizer.load(path)
    for save, other in ((session.module.save, checkpoint), (session.optimizer.save, path)):
        with pytest.raises(InvalidArgument, match="would be lost"):
            save(other)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"some text", "is not a firmstep program"),
        (b"PK\x03\x04" + bytes(99), "is a zip archive"),
        (GOOD[:5], "is not a firmstep program"),
        (GOOD.replace(b"\r\n", b"\n", 1), "is not a firmstep program"),
        *((GOOD[:size], "is truncated") for size in (8, 100, 1000, -1)),
        (GOOD[:8] + b"\xff" + GOOD[9:], "needs a newer version"),
        (GOOD[:8] + b"\0" + GOOD[9:], "is corrupt"),
        (GOOD[:16] + bytes(4) + GOOD[20:], "is corrupt"),
    ],
    ids=range(12),
)
def test_a_file_that_is_no_whole_program_is_named(path, content, message):
    path.write_bytes(content)
    assert_refused(path, message)


def test_a_missing_file_and_a_folder(path):
    with pytest.raises(firmstep.NotFound, match=r"net\.fprog"):
        firmstep.load_program(path)
    with pytest.raises(firmstep.AccessFailed):
        firmstep.load_program(path.parent)


def test_a_flipped_bit_is_noticed_in_any_byte():
    data, opened = np.frombuffer(GOOD, np.uint8).copy(), ffi.new("fstep_program **")
    for place in range(data.size):
        data[place] ^= 1 << place % 8
        assert lib.fstep_open_program(ffi.from_buffer(data), data.size, opened, ffi.NULL)
        data[place] ^= 1 << place % 8
    assert not lib.fstep_open_program(ffi.from_buffer(data), data.size, opened, ffi.NULL)


SOUND = {"settings": {"optimizer": "sgd"}}


@pytest.mark.parametrize(
    "notes",
    [
        *(b"", b"\xff", b"{", b"7", b"null", b"[]", b"{}"),
        *({"settings": value} for value in (None, [], {}, {"optimizer": []}, {"optimizer": "x"})),
        *(
            {"settings": {"optimizer": "sgd", key: value}}
            for key, value in [("lr", "x"), ("lr", -1), ("params", 1), ("threads", 9), ("", {})]
        ),
        *({**SOUND, "budget": value} for value in ("1KiB", -1, 0.5, [])),
        *({**SOUND, "output dtype": value} for value in ("O", "U9", 4, {})),
        *({**SOUND, "plan": value} for value in (1, [1], {"x": 1})),
        {**SOUND, "identity": [1]},
        {**SOUND, "fixed rows": 1},
    ],
    ids=str,
)
def test_odd_notes_are_refused_on_loading(path, notes):
    draft = Draft()
    draft.notes = notes
    assert_refused(draft.save(path), "is corrupt")


def test_notes_that_are_unknown_are_passed_over(path):
    draft = Draft()
    draft.notes = {**SOUND, "author": ["someone"]}
    assert firmstep.load_program(draft.save(path)).session().optimizer.algorithm == "sgd"


# ---- A large program, which stays in its file ----


@pytest.fixture
def mapped(path):
    program = firmstep.load_program(Draft().save(path, padding=16 << 20))
    assert program.image.mapped
    return program


def test_replacing_or_removing_a_mapped_file_does_no_harm(mapped, path):
    session, expected = mapped.session(), stored().session()
    for disturb in (session.module.save, stored("wide").save, os.remove):
        disturb(path)
        assert session.train_step(*tagger_data(8)) == expected.train_step(*tagger_data(8))
    assert snapshot(mapped.session()) == snapshot(stored().session())


def edit_in_place(path):
    with path.open("r+b") as file:
        file.write(bytes(len(GOOD)))


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda path: shutil.copyfile(PATHS[1], path),
        lambda path: os.truncate(path, 0),
        edit_in_place,
    ],
)
def test_writing_into_a_mapped_file_is_refused_and_the_training_is_kept(
    mapped, path, tmp_path, overwrite
):
    session, batch = mapped.session(), tagger_data(8)
    session.train_step(*batch)
    overwrite(path)
    for use in (
        lambda: session.train_step(*batch),
        lambda: session.eval_step(*batch),
        lambda: session.predict(*batch[:2]),
        lambda: session.module.save(tmp_path / "other.fprog"),
        lambda: mapped.save(tmp_path / "other.fprog"),
        mapped.session,
        lambda: str(mapped.plan),
    ):
        with refused(session, InvalidState, r"net\.fprog was written to while in use"):
            use()
    session.optimizer.save(tmp_path / "run.fstep")
    rescued = stored().session()
    rescued.optimizer.load(tmp_path / "run.fstep")
    assert snapshot(rescued) == snapshot(session)


@pytest.mark.parametrize("ending", ["flush", "fit"])
def test_pending_batches_outlive_the_truncation_of_a_mapped_file(mapped, path, ending):
    """In a child, since a read of what was cut off would kill the process."""
    session, expected = (program.session(accumulate=3) for program in (mapped, stored()))

    def batches():
        yield tagger_data(8)
        os.truncate(path, 0)
        yield tagger_data(8)

    def train():
        if ending == "fit":
            with pytest.raises(InvalidState, match="was written to while in use"):
                session.fit(batches())
        else:
            for either in (session, expected):
                either.train_step(*tagger_data(8))
            os.truncate(path, 0)
            for either in (session, expected):
                either.flush()
        assert snapshot(session) == snapshot(expected)

    assert in_child(train) == 0
