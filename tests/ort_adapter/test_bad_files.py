"""Damaged and absurd files. The checkpoints are built with the flatbuffers library alone."""

import os
import shutil
import subprocess
import sys

import flatbuffers
import numpy as np
import pytest

import firmstep
from firmstep import ort
from ort_adapter.traces import FILES


class Writer:
    def __init__(self):
        self.builder = flatbuffers.Builder()

    def table(self, *fields):
        """A field is None, text, an array, a list of tables, a NumPy scalar or an offset."""
        builder, fields = self.builder, [self.place(field) for field in fields]
        builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            if isinstance(field, np.generic):
                getattr(builder, f"Prepend{field.dtype.name.title()}Slot")(slot, field.item(), None)
            elif field is not None:
                builder.PrependUOffsetTRelativeSlot(slot, field, 0)
        return builder.EndObject()

    def place(self, field):
        if isinstance(field, str | bytes):
            return self.builder.CreateString(field)
        if isinstance(field, np.ndarray):
            return self.builder.CreateNumpyVector(field)
        if isinstance(field, list):
            self.builder.StartVector(4, len(field), 4)
            for table in reversed(field):
                self.builder.PrependUOffsetTRelative(table)
            return self.builder.EndVector()
        return field

    def tensor(self, name="w", dims=(1,), raw=b"\0" * 4, data_type=1, offset=-1):
        dims = np.array(dims, np.int64)
        return self.table(name, None, dims, np.int32(data_type), raw, None, np.int64(offset))

    def group(self, states, step=0, name="group0"):
        states = [self.table(*state) for state in states]
        return self.table(name, np.int64(step), np.float32(0.1), states)

    def file(self, params=(), frozen=(), groups=(), bag=None, version=2, external=False):
        module = self.table(list(params), list(frozen), None, np.bool_(external))
        self.builder.Finish(self.table(np.int32(version), module, list(groups), bag), b"ODTC")
        return self.builder.Output()

    def with_state(self, name, *moments, others=(), step=0):
        params = [self.tensor(name) for name in ("w", *others)]
        return self.file(params, groups=[self.group([(name, list(moments))], step)])


DAMAGED = {
    "not an ONNX Runtime checkpoint": lambda w: b"",
    "version 1; firmstep reads version 2": lambda w: w.file(version=1),
    "version 3": lambda w: w.file(version=3),
    "two tensors named 'w'": lambda w: w.file([w.tensor(), w.tensor()]),
    "'w' as both trainable and frozen": lambda w: w.file([w.tensor()], [w.tensor()]),
    "two groups named": lambda w: w.file(groups=[w.group([]), w.group([])]),
    "two properties named 'p'": lambda w: w.file(bag=w.table([w.table("p")], [w.table("p")])),
    "not UTF-8": lambda w: w.file([w.tensor(b"\xff")]),
    "1,025 bytes for a name": lambda w: w.file([w.tensor("n" * 1025)]),
    "9 dimensions for 'w'": lambda w: w.file([w.tensor(dims=[1] * 9)]),
    "'w' the ONNX type 16": lambda w: w.file([w.tensor(data_type=16)]),
    r"impossible shape \(-1, -1\)": lambda w: w.file([w.tensor(dims=[-1, -1])]),
    r"impossible shape \(0, ": lambda w: w.file([w.tensor(dims=[0, 2**62, 2**62], raw=b"")]),
    "4 bytes for 'w'": lambda w: w.file([w.tensor(dims=[2])]),
    "no external data": lambda w: w.file([w.tensor(offset=0)]),
    "step count -1": lambda w: w.with_state("w", w.tensor("momentum0"), step=-1),
    "state for 'x'": lambda w: w.with_state("x", w.tensor("momentum0")),
    "none for 'b'": lambda w: w.with_state("w", w.tensor("momentum0"), others=["b"]),
    "unexpected moments": lambda w: w.with_state("w", w.tensor("momentum1")),
    r"momentum0 of 'w'.*\(1, 1\)": lambda w: w.with_state("w", w.tensor("momentum0", [1, 1])),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_the_error_names_the_file_and_the_cause(message, tmp_path):
    (tmp_path / "bad.ckpt").write_bytes(DAMAGED[message](Writer()))
    with pytest.raises(firmstep.InvalidExternalData, match=f"bad.ckpt .*{message}"):
        ort.load_checkpoint(tmp_path / "bad.ckpt")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("raw", [b"\0\0\x80\x3f", b"\1\0\x80\x7f"], ids=["one", "signalling NaN"])
def test_an_sgd_buffer_that_onnx_runtime_ignores_is_left_out_with_a_warning(raw, tmp_path):
    w = Writer()
    (tmp_path / "c").write_bytes(w.with_state("w", w.tensor("momentum0", raw=raw)))
    with pytest.warns(ort.DataLossWarning, match="momentum0 is not zero"):
        assert ort.load_checkpoint(tmp_path / "c").groups[0].state == {"w": {"step": 0}}


def test_the_group_that_onnx_runtime_reads_comes_first(tmp_path):
    w = Writer()
    (tmp_path / "c").write_bytes(w.file(groups=[w.group([], name="a"), w.group([])]))
    assert [group.name for group in ort.load_checkpoint(tmp_path / "c").groups] == ["group0", "a"]


def test_every_truncation_is_refused(tmp_path):
    data = (FILES / "step5_frozen.ckpt").read_bytes()
    for length in range(len(data.rstrip(b"\0"))):
        (tmp_path / "c").write_bytes(data[:length])
        with pytest.raises(firmstep.InvalidExternalData):
            ort.load_checkpoint(tmp_path / "c")


def aliased_data(w):
    raw = w.place(bytes(2**22))
    return w.file([w.tensor(str(i), [2**20], raw) for i in range(5000)])


def aliased_text(w):
    text = w.place("x" * 2**22)
    return w.file(bag=w.table([], [], [w.table(str(i), text) for i in range(5000)]))


def aliased_states(w):
    names = [str(i) for i in range(2000)]
    moments = w.place([w.tensor("momentum0")])
    states = w.place([w.table(name, moments) for name in names])
    groups = [w.table(name, None, None, states) for name in names]
    return w.file([w.tensor(name) for name in names], groups=groups)


def aliased_external(w):
    return w.file([w.tensor(str(i), [2**20], None, offset=0) for i in range(5000)], external=True)


def claimed_count(w):
    return w.file([w.table(w.place(np.uint32([2**32 - 1])) - 4)])


ABSURD = [
    (aliased_data, "same bytes over and over"),
    (aliased_text, "same bytes over and over"),
    (aliased_states, "same bytes over and over"),
    (aliased_external, "same bytes over and over"),
    (claimed_count, "claims 4,294,967,295"),
    (lambda w: w.file([w.tensor(dims=[2**40])]), "4 bytes for 'w'"),
    (lambda w: w.file([w.tensor(dims=[2**40], offset=0)], external=True), "truncated"),
    (lambda w: w.file([w.tensor(offset=2**63 - 1)], external=True), "truncated"),
    (lambda w: w.file(frozen=[w.tensor()] * 2).ljust(2**22), "two tensors"),
]

CAPPED = """
import os, resource, sys
import firmstep.ort
size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (size + 2**26,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
for path in sys.argv[1:]:
    try:
        firmstep.ort.load_checkpoint(path)
    except firmstep.InvalidExternalData as error:
        print(error)
"""


def test_absurd_sizes_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    """Read without limits, the aliased files would come to 20 GB or four million states."""
    cases = [*ABSURD, (lambda w: w.file(), "ends at 2 GiB")]
    paths = [tmp_path / str(index) for index in range(len(cases))]
    for path, (build, _) in zip(paths, cases, strict=True):
        path.write_bytes(build(Writer()))
        path.with_suffix(".data").write_bytes(bytes(2**22))
    os.truncate(paths[-1], 2**31)
    output = subprocess.check_output([sys.executable, "-c", CAPPED, *paths], text=True)
    for line, (_, message) in zip(output.splitlines(), cases, strict=True):
        assert message in line


@pytest.fixture
def external(tmp_path):
    (tmp_path / "run").mkdir()
    return shutil.copy(FILES / "external.ckpt", tmp_path / "run/c")


def test_external_data_that_is_missing_short_or_a_pipe(external):
    data = external.with_suffix(".data")
    with pytest.raises(firmstep.NotFound, match=r"c\.data"):
        ort.load_checkpoint(external)
    os.mkfifo(data)
    with pytest.raises(firmstep.AccessFailed, match=r"c\.data: it is not a file"):
        ort.load_checkpoint(external)
    data.unlink()
    data.write_bytes(bytes(635))
    with pytest.raises(firmstep.InvalidExternalData, match=r"\.data file, which is truncated"):
        ort.load_checkpoint(external)


def test_a_link_cannot_lead_out_of_the_folder(external, tmp_path):
    (tmp_path / "run-other").write_bytes(bytes(1000))
    external.with_suffix(".data").symlink_to("../run-other")
    with pytest.raises(firmstep.InvalidExternalData, match="out of its folder"):
        ort.load_checkpoint(external)
    with pytest.raises(firmstep.InvalidExternalData, match="out of its folder"):
        ort.save_checkpoint(
            ort.load_checkpoint(FILES / "initial.ckpt"), external, external_data=True
        )
    assert (tmp_path / "run-other").read_bytes() == bytes(1000)


def test_both_files_may_be_links_to_one_folder(tmp_path):
    for suffix in ("", ".data"):
        (tmp_path / f"latest{suffix}").symlink_to(FILES / f"external.ckpt{suffix}")
    assert ort.load_checkpoint(tmp_path / "latest").groups[0].step_count == 5


@pytest.mark.parametrize("name", [b"labels", b"Gemm"])
def test_a_graph_whose_names_are_not_utf8(name, tmp_path):
    data = (FILES / "training_model.onnx").read_bytes()
    (tmp_path / "g.onnx").write_bytes(data.replace(name, b"\xff" * len(name)))
    with pytest.raises(firmstep.InvalidExternalData, match="not UTF-8"):
        ort.Module(tmp_path / "g.onnx", FILES / "initial.ckpt")


def test_a_large_file_is_not_parsed_as_an_optimizer_graph(tmp_path):
    (tmp_path / "g.onnx").write_bytes(bytes(2**18 + 1))
    with pytest.raises(firmstep.InvalidExternalData, match="too many for an optimizer graph"):
        ort.optimizer_from_graph(tmp_path / "g.onnx", [np.ones(1, np.float32)])
