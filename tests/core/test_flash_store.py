"""The two-slot store: on simulated flash, and as a dump that Python reads."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import firmstep
from firmstep.cli import main
from support.checkpoints import outcome, step_in, trained
from support.native import CORE, SANITIZERS, build, run

FILES = Path(__file__).with_name("checkpoints")

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def real_parts(tmp_path_factory):
    program = tmp_path_factory.mktemp("store") / "real_parts"
    return build(program, *SANITIZERS, FILES / "real_parts.c", *CORE)


@pytest.mark.parametrize(
    "case",
    [
        *("constant_tensor", "half_written_cells", "erased_cells", "passing_read_faults"),
        *("weak_seal", "returning_seal", "tools", "damage", "ruined_weights"),
    ],
)
def test_the_store_on_flash_that_behaves_as_real_parts_do(real_parts, case):
    assert run(real_parts, case).split() == [case]


def half(path, steps, sequence, size=8192, seal_bytes=16, erased=b"\xff", **keywords):
    """As docs/checkpoint-format.md has it."""
    trained(steps=steps, **keywords).save(path)
    seal = struct.pack("<8sII", b"firmstep", sequence, sequence ^ 0xFFFFFFFF)
    data = path.read_bytes().ljust(size - seal_bytes, erased) + seal.ljust(seal_bytes, b"\xff")
    path.unlink()
    return data


def inspect(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def dump(tmp_path):
    return tmp_path / "flash.bin"


@pytest.mark.parametrize("sequences", [(1, 2), (3, 2), (2**32 - 1, 0), (0, 2**32 - 1)])
@pytest.mark.parametrize(
    "flash",
    [{}, {"seal_bytes": 256}, {"erased": b"\0"}, {"size": 15 * 528, "seal_bytes": 528}],
    ids=["plain", "large pages", "erased to zero", "odd pages"],
)
@pytest.mark.parametrize(
    ("before", "after"),
    [(b"", b""), (b"", b"\xff" * 4096), (b'code {"__firmstep__.manifest' * 3, b"more" * 200_000)],
    ids=["the store", "a block to spare", "the whole chip"],
)
def test_a_dump_gives_its_newest_checkpoint(dump, capsys, sequences, flash, before, after):
    dump.write_bytes(
        before + half(dump, 4, sequences[0], **flash) + half(dump, 5, sequences[1], **flash) + after
    )
    newest = 5 if (sequences[1] - sequences[0]) % 2**32 == 1 else 4
    assert step_in(dump) == inspect(dump, capsys)["groups"][0]["step_count"] == newest
    opt = trained(seed=1)
    opt.load(dump)
    assert outcome(opt) == outcome(trained(steps=newest))


@pytest.mark.parametrize("blank", [0, 1])
def test_a_dump_with_an_erased_half_converts_and_plans(dump, tmp_path, blank):
    halves = [half(dump, 2, 7)]
    halves.insert(blank, b"\xff" * 8192)
    dump.write_bytes(b"".join(halves))
    for name in ("out.fstep", "out.safetensors"):
        assert main(["convert", str(dump), str(tmp_path / name)]) == 0
    assert step_in(tmp_path / "out.fstep") == 2
    np.testing.assert_equal(load_file(tmp_path / "out.safetensors"), dict(trained(steps=2).params))
    assert main(["plan", str(dump)]) == 0


@pytest.mark.parametrize("newest", [0, 1])
@pytest.mark.parametrize("place", [0, 40, 2000, 8192 - 16, 8192 - 1])
def test_a_dump_says_so_if_it_falls_back_on_the_older_half(dump, capsys, newest, place):
    halves = [half(dump, 1, 1)]
    halves.insert(newest, half(dump, 2, 2))
    data = bytearray(b"".join(halves))
    data[8192 * newest + place] ^= 0x10
    dump.write_bytes(data)
    with pytest.warns(UserWarning, match="may have been the newer"):
        assert step_in(dump) == 1
    assert "may have been the newer" in inspect(dump, capsys)["notes"][0]


@pytest.mark.parametrize("end", [8192 + 100, 8192 + 2000, 2 * 8192 - 1])
def test_a_dump_that_is_cut_short_says_so_too(dump, end):
    dump.write_bytes((half(dump, 1, 1) + half(dump, 2, 2))[:end])
    with pytest.warns(UserWarning):
        assert step_in(dump) == 1


def test_a_tensor_that_holds_a_store_is_not_taken_for_one(dump):
    inner = np.frombuffer(half(dump, 1, 9, size=4096), np.uint8)
    dump.write_bytes(half(dump, 2, 1, frozen={"blob": inner}) + b"\xff" * 8192)
    assert step_in(dump) == 2


def test_a_dump_with_two_stores_or_with_none_that_is_whole_is_refused(dump):
    store = half(dump, 1, 1) + half(dump, 2, 2)
    for data in (store * 2, store.replace(b"F32", b"F33")):
        dump.write_bytes(data)
        with pytest.raises(firmstep.InvalidExternalData):
            firmstep.load_checkpoint(dump)


def test_a_store_that_the_first_release_wrote_opens():
    checkpoint = firmstep.load_checkpoint(FILES / "version1-store.bin")
    assert (checkpoint.properties, checkpoint.groups[0].step_count) == ({"generation": 2}, 2)
