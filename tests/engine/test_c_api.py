"""firmstep_engine.h as firmware uses it: one arena, samples one by one, and a flash store."""

import itertools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import firmstep
from engine.device import Engine, Flash, batches, model, predictor, program, trainer
from firmstep.cli import main
from firmstep.lowlevel import ffi, lib

BATCHES = batches(6)


def trained(flash, steps, **settings):
    """It saves after every step."""
    engine = trainer(**settings)
    for batch in BATCHES[:steps]:
        assert engine.train(batch) == engine.save(flash) == 0
    return engine


def bytes_of(session, path):
    session.optimizer.save(path)
    return path.read_bytes()


def with_nan(batch):
    return np.where(batch[0] > 2, np.float32("nan"), batch[0]), batch[1]


@pytest.mark.parametrize("size", [0, 1000, program().plan.nbytes - 1])
def test_a_small_arena_is_told_the_whole_size(size):
    engine = Engine()
    assert engine.create_trainer(size) == lib.FSTEP_ARENA_TOO_SMALL
    assert (engine.error.required, engine.error.available) == (program().plan.nbytes, size)
    assert engine.create_trainer(engine.error.required) == engine.train(BATCHES[0]) == 0


def test_a_resumed_device_ends_with_pythons_checkpoint(tmp_path):
    flash, engine, session = Flash(), trainer(), program().session(lr=0.01)
    trained(flash, 3)
    assert engine.load(flash) == 0
    for batch in BATCHES[3:]:
        assert engine.train(batch) == 0
    assert engine.save(flash) == 0
    for batch in BATCHES:
        loss = session.train_step(*batch)
    assert engine.loss[0] == loss
    assert bytes_of(session, tmp_path / "a") in flash.cells


def test_single_samples_add_up_as_in_a_session_and_in_numpy(tmp_path):
    samples, flash, engine = batches(7, rows=1), Flash(), trainer()
    session, by_hand = program().session(lr=0.01, accumulate=3), program().session(lr=0.01)
    for group in (samples[:3], samples[3:6], samples[6:]):
        sums = {}
        for sample in group:
            assert engine.accumulate(sample) == 0
            session.train_step(*sample)
            for name, gradient in by_hand.module.forward_backward(*sample)[1].items():
                sums[name] = sums[name] + gradient if name in sums else gradient.copy()
        assert engine.pending == len(group) and engine.flush() == engine.pending == 0
        by_hand.optimizer.step({name: total / len(group) for name, total in sums.items()})
    session.flush()
    assert engine.flush() == engine.save(flash) == 0
    assert bytes_of(session, tmp_path / "a") == bytes_of(by_hand, tmp_path / "b")
    assert bytes_of(session, tmp_path / "a") in flash.cells


def test_a_refused_batch_leaves_those_before_it_pending():
    engine, clean = trainer(), trainer()
    assert engine.accumulate(BATCHES[0]) == clean.accumulate(BATCHES[0]) == 0
    assert engine.accumulate(with_nan(BATCHES[1])) == lib.FSTEP_NONFINITE_GRADIENT
    assert engine.accumulate((BATCHES[1][0], np.full(4, 4))) == lib.FSTEP_BAD_INDEX
    assert engine.train(BATCHES[1]) == engine.save(Flash()) == lib.FSTEP_BATCHES_PENDING
    for each in (engine, clean):
        assert each.accumulate(BATCHES[1]) == each.flush() == 0
    assert engine.state() == clean.state()


def test_discarding_puts_the_statistics_and_the_dropout_counter_back():
    engine = trained(Flash(), 1)
    before = engine.state()
    assert engine.accumulate(BATCHES[1]) == engine.accumulate(BATCHES[2]) == 0
    assert engine.state() != before
    lib.fstep_discard(engine.both[0])
    assert (engine.state(), engine.pending) == (before, 0)


def test_an_arena_without_room_for_the_sum_says_what_would_do():
    engine = trainer(size=program().plan.nbytes)
    before = engine.state()
    assert engine.accumulate(BATCHES[0]) == lib.FSTEP_ARENA_TOO_SMALL
    size = program().plan.nbytes + engine.error.required - engine.error.available
    assert engine.state() == before and trainer(size=size).accumulate(BATCHES[0]) == 0
    program().session(accumulate=2, budget=size)
    with pytest.raises(firmstep.MemoryAllocationFailed):
        program().session(accumulate=2, budget=size - 1)


def test_a_sessions_refused_step_takes_its_batches_statistics_with_it():
    noisy = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1, bias=False))
    x, y = np.ones((8, 3), np.float32), np.zeros((8, 1), np.float32)
    session = firmstep.compile(noisy, (x, y), loss="l1").session(accumulate=2)
    session.train_step(x, y)
    assert session.module.buffers["firmstep.noise_count"] == 1
    with pytest.raises(firmstep.NonFiniteGradient, match="loss"):
        session.train_step(x, y + np.inf)  # whose gradients are finite
    assert session.pending_batches == 1
    with pytest.raises(firmstep.InvalidArgument, match="so large"):
        session.train_step(x * 1e30, y)
    assert session.pending_batches == session.module.buffers["firmstep.noise_count"] == 0


def test_a_load_drops_pending_batches_and_keeps_what_it_loaded(tmp_path):
    flash, engine = Flash(), trainer()
    saved = trained(flash, 2).state()
    assert engine.accumulate(BATCHES[0]) == engine.load(flash) == 0
    lib.fstep_discard(engine.both[0])
    assert engine.state() == saved

    (tmp_path / "dump").write_bytes(flash.cells)
    session = program().session(accumulate=2)
    session.train_step(*BATCHES[0])
    session.optimizer.load(tmp_path / "dump")
    assert session.pending_batches == 0
    assert session.module.buffers["firmstep.noise_count"] == 2


def test_a_predictor_needs_only_the_stores_weights():
    flash, engine = Flash(), predictor()
    assert 2 * engine.arena.size < program().plan.nbytes
    assert Engine().create_predictor(engine.arena.size - 1) == lib.FSTEP_ARENA_TOO_SMALL
    assert engine.load(flash) == lib.FSTEP_NO_CHECKPOINT
    source = trained(flash, 3)
    assert engine.load(flash) == engine.predict(BATCHES[5][0]) == source.predict(BATCHES[5][0]) == 0
    assert engine.output.tobytes() == source.output.tobytes()
    assert engine.evaluate(BATCHES[0]) == engine.train(BATCHES[0]) == lib.FSTEP_PREDICTS_ONLY


@pytest.mark.parametrize("create", [trainer, predictor])
def test_half_loaded_weights_never_predict(create):
    flash, outcomes = Flash(), set()
    saved = trained(flash, 1).state()
    for reads in itertools.count(0, 7):
        engine, flash.reads_left = create(), reads
        first = engine.state()
        if engine.load(flash) == 0:
            break
        outcomes.add(reason := engine.predict(BATCHES[0][0]))
        assert reason == lib.FSTEP_HALF_LOADED or engine.state() == first
        assert not reason or engine.save(Flash()) == lib.FSTEP_HALF_LOADED
        flash.reads_left = float("inf")
        assert engine.load(flash) == engine.predict(BATCHES[0][0]) == 0 and engine.state() == saved
    assert outcomes == {0, lib.FSTEP_HALF_LOADED}


def test_new_firmware_keeps_its_own_rate_and_clipping():
    def after_loading(**settings):
        engine = trainer(**settings)
        assert engine.load(flash) == 0
        optimizer = engine.both[1]
        progress = lib.fstep_get_progress(lib.fstep_next_group(optimizer, ffi.NULL))
        return progress.step, progress.lr, lib.fstep_get_config(optimizer).max_grad_norm

    flash = Flash()
    old = trained(flash, 2, lr=0.01, max_grad_norm=1)
    group = lib.fstep_next_group(old.both[1], ffi.NULL)
    assert old.call(lib.fstep_set_lr, old.both[1], group, 0.005) == old.save(flash) == 0
    assert after_loading(lr=0.02, max_grad_norm=3) == (2, 0.02, 3)
    assert after_loading(lr=0.01) == (2, 0.005, 0)  # the rate that was set by hand


def test_firmwares_own_properties_go_with_the_checkpoint():
    flash, name, seen = Flash(), ffi.new("char[]", b"seen"), ffi.new("int64_t *", 77)
    properties = [(name, lib.FSTEP_INT64, seen)]
    assert trainer().save(flash, properties) == 0
    for engine in (trainer(), predictor()):
        seen[0] = 0
        assert engine.load(flash, properties) == 0 and seen[0] == 77


@pytest.mark.parametrize("erases", [True, False])
@pytest.mark.parametrize("saves", [1, 2, 3])
def test_a_reset_leaves_the_newest_checkpoint_or_none(erases, saves):
    flash = Flash(erases)
    newest, cells = trained(flash, saves).state(), bytes(flash.cells)
    for operations in itertools.count():
        engine, flash.cells[:], flash.operations_left = trainer(), cells, operations
        done = engine.call(lib.fstep_store_reset, flash.cdata) == 0
        reason = engine.load(flash)
        assert reason == lib.FSTEP_NO_CHECKPOINT or (reason >> 8 == 0 and engine.state() == newest)
        if done:
            break
    assert operations > 10 and set(flash.cells) == {0xFF}


def test_a_dump_of_the_flash_gets_back_to_torch(tmp_path, capsys):
    flash, dump, x = Flash(), tmp_path / "dump.bin", BATCHES[5][0]
    engine = trained(flash, 3)
    assert engine.predict(x) == 0
    dump.write_bytes(bytes(4096) + flash.cells)
    assert main(["inspect", str(dump)]) == 0
    assert "5.running_var" in capsys.readouterr().out
    assert main(["convert", str(dump), str(tmp_path / "w.safetensors")]) == 0
    converted, copied, session = model().eval(), model().eval(), program().session()
    converted.load_state_dict(load_file(tmp_path / "w.safetensors"), strict=False)
    session.optimizer.load(dump)
    session.module.copy_to(copied)
    for each in (converted, copied):
        np.testing.assert_allclose(each(torch.from_numpy(x)).detach(), engine.output, atol=1e-5)


class FlakyFlash(Flash):
    """Only the read that takes `reads_left` below zero fails."""

    def _read(self, *arguments):
        return super()._read(*arguments) or self.reads_left < -1


def test_a_passing_read_fault_stops_a_reset_and_is_not_taken_for_damage():
    engine = trained(flash := FlakyFlash(), 2)
    cells, flash.reads_left = bytes(flash.cells), 0
    assert engine.call(lib.fstep_store_reset, flash.cdata) == lib.FSTEP_READ_FAILED
    assert flash.cells == cells
    reasons = set()
    for reads in itertools.count(0, 7):
        flash.reads_left = reads
        reasons.add(engine.call(lib.fstep_verify_checkpoint, flash.cdata))
        if flash.reads_left >= 0:
            break
    assert reasons == {0, lib.FSTEP_READ_FAILED}


def test_a_save_spares_a_checkpoint_whose_names_do_not_fit_its_buffer():
    flash, engine, large = Flash(), trainer(), ffi.new("char[]", 512)
    name, value = ffi.new("char[]", b"n" * 300), ffi.new("int64_t *")
    flash.cdata.buffer, flash.cdata.buffer_size = large, len(large)
    assert engine.save(flash, [(name, lib.FSTEP_INT64, value)]) == 0
    cells, flash.cdata.buffer_size = bytes(flash.cells), Flash.PAGE
    assert engine.save(flash) == lib.FSTEP_BAD_MEDIUM and flash.cells == cells


def test_a_plain_checkpoint_opens_in_flash_that_is_too_small_for_a_store(tmp_path):
    flash, checkpoint = Flash(), bytes_of(program().session(), tmp_path / "run.fstep")
    flash.cells[: len(checkpoint)], flash.cdata.erase_size = checkpoint, Flash.SIZE
    assert Engine().call(lib.fstep_verify_checkpoint, flash.cdata) == 0


def test_a_sum_that_is_missing_or_too_short_is_refused():
    engine, values = trainer(), ffi.new("float[]", [7, 7])
    weight = program().image.with_role("weight")[0]
    gradient, name = np.ones(weight.sizes, np.float32), ffi.new("char[]", weight.name.encode())
    sizes = ffi.new("size_t[]", weight.sizes)
    tensors = [(name, ffi.from_buffer(gradient), lib.FSTEP_FLOAT32, len(sizes), sizes, ffi.NULL)]
    for total, reason in [
        (ffi.NULL, lib.FSTEP_NULL_ARGUMENT),
        (ffi.new("fstep_sum *"), lib.FSTEP_NULL_ARGUMENT),
        (short := ffi.new("fstep_sum *", (values, 2, 0)), lib.FSTEP_OUTSIDE_SUM),
    ]:
        assert engine.call(lib.fstep_add_to_sum, engine.both[1], total, tensors, 1) == reason
    assert ([*values], short.batches) == ([7, 7], 0)
