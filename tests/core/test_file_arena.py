"""State on disk."""

import errno
import os

import numpy as np
import pytest

from firmstep import (
    AccessFailed,
    AdamW,
    InvalidArgument,
    MemoryAllocationFailed,
    NotFound,
    file_arena,
    plan,
)
from support.optimizers import STATE_DTYPES, bits, normal, ones, run_python


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_a_file_arena_gives_the_same_bits_and_leaves_no_file(tmp_path, state_dtype):
    def train(arena):
        opt = AdamW([ones(5000)], state_dtype=state_dtype, arena=arena)
        for gradient in normal(np.random.default_rng(0), (3, 5000)):
            opt.step([gradient])
        assert not os.listdir(tmp_path)
        return bits(opt)

    size = plan([(5000,)], state_dtype=state_dtype).nbytes
    assert train(file_arena(tmp_path, size)) == train(None)


@pytest.mark.parametrize("fallocate", ["works", "absent", errno.EOPNOTSUPP, errno.EINVAL])
def test_its_blocks_are_reserved_up_front_in_the_folder_as_typed(tmp_path, monkeypatch, fallocate):
    def unsupported(*_):
        raise OSError(fallocate, "not here")

    if fallocate == "absent":  # as on macOS
        monkeypatch.delattr(os, "posix_fallocate")
    elif fallocate != "works":
        monkeypatch.setattr(os, "posix_fallocate", unsupported)
    (tmp_path / "my state é").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    arena = file_arena("~/my state é/", "1 MiB")
    links = [entry.path for entry in os.scandir("/proc/self/fd")]
    (file,) = [link for link in links if "my state é" in os.path.realpath(link)]
    assert os.stat(file).st_blocks * 512 >= len(arena) == 2**20


@pytest.mark.parametrize("system", ["", "del os.posix_fallocate"])
def test_a_disk_without_room_is_an_error_at_once(tmp_path, system):
    code = f"""
    {system}
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    try:
        firmstep.file_arena(sys.argv[1], "1MiB")
    except firmstep.MemoryAllocationFailed as error:
        print(error.required, error)
    """
    assert run_python(code, tmp_path).startswith(f"1048576 {tmp_path} has no room for 1 MiB")
    assert not os.listdir(tmp_path)


def test_without_fallocate_a_size_beyond_the_disk_is_refused_before_filling_it(
    tmp_path, monkeypatch
):
    monkeypatch.delattr(os, "posix_fallocate")
    monkeypatch.delattr(os, "write")
    with pytest.raises(MemoryAllocationFailed, match="No space left"):
        file_arena(tmp_path, 2**62)


def test_a_wrong_folder_or_size_is_named(tmp_path):
    with pytest.raises(NotFound, match="missing"):
        file_arena(tmp_path / "missing", 4096)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(AccessFailed, match="Not a directory"):
        file_arena(tmp_path / "file", 4096)
    assert (tmp_path / "file").read_text() == "mine"
    with pytest.raises(InvalidArgument, match="above zero"):
        file_arena(tmp_path, 0)
