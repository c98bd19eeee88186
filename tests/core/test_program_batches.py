"""What a program's session takes as data: single batches, `fit` and `predict`."""

import numpy as np
import pytest

import firmstep
from firmstep import InvalidArgument, InvalidExternalData
from support.programs import Draft, example, refused, snapshot, stored, tagger_data

X, WORDS, LABELS = tagger_data(8)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((X, WORDS), r"takes 3 arrays here \(input 0, input 1, input 2\), not 2"),
        ((), "not 0"),
        ((X[:, :2], WORDS, LABELS), "input 0 must have the shape rows x 3 x 8, not 8 x 2 x 8"),
        ((X, WORDS, LABELS[:7]), "input 2 must have the shape 8, not 7"),
        ((X, WORDS, 3), "input 2 must have the shape 8, not scalar"),
        ((1.0, WORDS, LABELS), "input 0 must have the shape rows x 3 x 8, not scalar"),
        (tagger_data(9), "9 rows, but the program takes at most 8"),
        (tagger_data(1), "at least 2, as batch norm needs"),
        (tagger_data(0), "0 rows"),
        ((X, WORDS, LABELS + 0.5), "input 2 is int64, which cannot hold"),
        ((X.astype(float) * 1e300, WORDS, LABELS), "input 0 is float32, which cannot hold"),
        ((X + 1j, WORDS, LABELS), "input 0 must be an array of numbers"),
        ((X, WORDS, ["cat"] * 8), "input 2 must be an array of numbers"),
        ((X, None, LABELS), "input 1 must be an array of numbers"),
        ((np.ma.masked_less(X, 0), WORDS, LABELS), "input 0 has masked values"),
    ],
)
def test_a_bad_batch_is_named(batch, message):
    session = stored().session()
    session.train_step(X, WORDS, LABELS)  # the next batch is compared with this one
    with refused(session, InvalidArgument, message):
        session.train_step(*batch)


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        unaligned,
        np.ndarray.tolist,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x, x.shape),  # which is read-only
    ],
)
def test_the_form_of_an_array_changes_nothing(change):
    session = stored().session()
    assert session.eval_step(X, WORDS, LABELS) == session.eval_step(
        *map(change, (X, WORDS, LABELS))
    )


# ---- fit ----


def batches_of_fit(session, rows):
    seen, step = [], session.train_step
    session.train_step = lambda *batch: seen.append(batch[0][:, 0, 0]) or step(*batch)
    data = tagger_data(rows)
    session.fit(*data)
    return seen, data[0][:, 0, 0]


@pytest.mark.parametrize(("rows", "sizes"), [(3, [3]), (16, [8, 8]), (18, [8, 8, 2]), (17, [8, 8])])
def test_fit_drops_only_a_single_row_that_batch_norm_cannot_take(rows, sizes):
    seen, given = batches_of_fit(stored().session(), rows)
    assert list(map(len, seen)) == sizes
    assert len({*np.concatenate(seen)} & {*given}) == sum(sizes)


def test_without_batch_norm_fit_takes_a_last_single_row():
    session = stored("functions").session()
    session.fit(*(np.concatenate([x, x[:1]]) for x in example("functions")))
    assert session.optimizer.step_count == 2


@pytest.mark.parametrize("settings", [{}, {"accumulate": 2}, {"state_dtype": "int8"}], ids=str)
@pytest.mark.parametrize("broken_after", [1, 6, 9])
def test_fit_resumes_to_the_same_bits(tmp_path, settings, broken_after):
    data, options = tagger_data(35), {"epochs": 3, "checkpoint_every": 2}
    unbroken = stored().session(**settings)
    losses = unbroken.fit(*data, checkpoint=tmp_path / "unbroken.fstep", **options)

    broken = stored().session(**settings)
    step, left = broken.train_step, list(range(broken_after))

    def interrupted(*batch):
        if not left:
            raise KeyboardInterrupt
        left.pop()
        return step(*batch)

    broken.train_step = interrupted
    with pytest.raises(KeyboardInterrupt):
        broken.fit(*data, checkpoint=tmp_path / "run.fstep", **options)
    for resumed in (stored().session(threads=1, backend="scalar", **settings), broken):
        resumed.__dict__.pop("train_step", None)
        assert resumed.fit(*data, checkpoint=tmp_path / "run.fstep", **options) == losses
        assert snapshot(resumed) == snapshot(unbroken)


def test_fit_refuses_the_checkpoint_of_another_program_with_the_same_shapes(tmp_path):
    data, path = tagger_data(16), tmp_path / "run.fstep"
    stored().session().fit(*data, checkpoint=path)
    before, draft = path.read_bytes(), Draft()
    draft.notes = {**draft.notes, "identity": 1}
    session = firmstep.load_program(draft.save(tmp_path / "other.fprog")).session()
    with refused(session, InvalidExternalData, "differs in its program"):
        session.fit(*data, epochs=2, checkpoint=path)
    assert path.read_bytes() == before


# ---- predict ----


@pytest.mark.parametrize("rows", [0, 1, 7, 8, 9, 16, 27])
def test_predict_takes_any_number_of_rows(rows):
    session, (x, words, _) = stored().session(), tagger_data(rows)
    output = session.predict(x, words)
    assert (output.shape, output.dtype) == ((rows, 5), np.float32)
    for row in range(rows):
        np.testing.assert_array_equal(output[row], session.predict(x[[row]], words[[row]])[0])


def test_predict_names_the_row_of_a_bad_index_in_all_of_the_data():
    x, words, _ = tagger_data(30)
    words[21, 2] = 11
    with pytest.raises(InvalidArgument, match="see row 21 of input 1"):
        stored().session().predict(x, words)


def test_predict_takes_no_targets_and_no_ragged_rows():
    session = stored().session()
    with pytest.raises(InvalidArgument, match=r"takes 2 arrays here \(input 0, input 1\), not 3"):
        session.predict(X, WORDS, LABELS)
    with pytest.raises(InvalidArgument, match="input 1 must have the shape 20 x 4, not 8 x 4"):
        session.predict(tagger_data(20)[0], WORDS)


def test_fit_names_the_row_of_a_bad_label_in_the_data_and_not_in_its_shuffled_batch():
    x, words, labels = tagger_data(50)
    labels[37] = 99
    with pytest.raises(InvalidArgument, match="row 37 of the data"):
        stored().session().fit(x, words, labels)
