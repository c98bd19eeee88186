"""A bad checkpoint is an error that names the cause, and changes nothing."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import firmstep
from firmstep import InvalidExternalData
from firmstep.lowlevel import ffi, lib
from support.checkpoints import SHAPES, outcome, patch, sections, tensors, trained
from support.optimizers import f32, ones, refused, run_python

# From the manifest's start, in the file of `trained`.
GROUP, SETTINGS, FIRST_TENSOR = 48, 64, 152


def test_every_truncation_and_bit_flip(path):
    shapes, keywords = {"w": (3,)}, {"state_dtype": "int8", "frozen": {"f": np.int8([1])}}
    trained(shapes=shapes, **keywords).save(path, properties={"p": "x"})
    opt, good = trained(shapes=shapes, seed=1, **keywords), path.read_bytes()
    with refused(opt, InvalidExternalData), open(path, "r+b", buffering=0) as file:
        for at, byte in enumerate(good):
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), at)
                with pytest.raises(InvalidExternalData, match=r"corrupt|truncated|not a firmstep"):
                    opt.load(path)
            os.pwrite(file.fileno(), bytes([byte]), at)
        for size in reversed(range(1, len(good))):
            file.truncate(size)
            with pytest.raises(InvalidExternalData, match=r"run\.fstep is truncated"):
                opt.load(path)
        opt.load(path)


@pytest.mark.parametrize("threads", [1, 2])
def test_damage_anywhere_in_a_large_tensor(path, threads):
    opt = trained(shapes={"w": (300_001,)}, threads=threads)
    opt.save(path)
    good = path.read_bytes()
    manifest, start = sections(good)
    for at in range(start, len(good) - 8192, 250_000):
        swapped = good[at + 4096 : at + 8192] + good[at : at + 4096]
        path.write_bytes(good[:at] + swapped + good[at + 8192 :])
        with refused(opt, InvalidExternalData, "checksum"):
            opt.load(path)
    for index in (0, 100_000, 299_990, 300_000):
        path.write_bytes(good)
        patch(path, start - manifest + 4 * (2 * 300_001 + index), "<f", -1)
        with refused(opt, InvalidExternalData, "'w' has a moment"):
            opt.load(path)
        checkpoint = trained(shapes={"w": (300_001,)}, seed=1).checkpoint()
        checkpoint.groups[0].state["w"]["exp_avg_sq"][index] = -1
        with refused(opt, match="'w' has a moment"):
            opt.restore(checkpoint)


@pytest.mark.parametrize(
    ("offset", "layout", "value", "message"),
    [
        (8, "<I", 3, "needs a newer version"),
        (8, "<I", 0, "malformed"),
        (12, "<I", 2**32 - 1, "malformed"),
        (12, "<I", 2, "malformed"),
        (12, "<I", 99, "malformed"),
        (16, "<Q", 2**62, "malformed"),
        (24, "<Q", 2**64 - 1, "truncated"),
        (32, "<d", np.nan, "malformed"),
        (44, "B", 4, "malformed"),
        (45, "B", 1, "malformed"),
        (GROUP, "B", 9, "malformed"),
        (SETTINGS, "<d", -1, "lr"),
        (SETTINGS + 16, "<d", 1, "betas"),
        (SETTINGS + 32, "<d", 0, "eps"),
        (SETTINGS + 80, "B", 7, "schedule"),
        (SETTINGS + 81, "B", 2, "variant"),
        (FIRST_TENSOR + 1, "B", 1, "malformed"),
        (FIRST_TENSOR + 2, "B", 9, "malformed"),
        (FIRST_TENSOR + 3, "B", 4, "malformed"),
        (FIRST_TENSOR + 6, "<H", 1025, "malformed"),
        (FIRST_TENSOR + 16, "<Q", 2**40, "malformed"),
        (FIRST_TENSOR + 16, "<Q", 2**63, "malformed"),
        (FIRST_TENSOR + 32, "B", 0, "malformed"),
    ],
)
def test_bad_fields_under_a_right_checksum(path, offset, layout, value, message):
    patch(path, offset, layout, value)
    opt = trained(seed=1)
    with refused(opt, InvalidExternalData, message):
        opt.load(path)
    with pytest.raises(InvalidExternalData, match=message):
        firmstep.load_checkpoint(path)


def test_a_bad_current_rate_or_a_repeated_name(path):
    opt = trained(shapes={"a": (2,), "b": (2,)})
    for edit, message in [((SETTINGS + 56, "<d", np.nan), "lr"), ((176, "c", b"b"), "malformed")]:
        opt.save(path)
        patch(path, *edit)
        with refused(opt, InvalidExternalData, message):
            opt.load(path)


def test_a_repeated_property(path):
    opt = trained()
    opt.save(path, properties={"one": 1, "two": 2.0})
    manifest, start = sections(path.read_bytes())
    patch(path, path.read_bytes()[manifest:start].index(b"two"), "3s", b"one")
    for load in (opt.load, firmstep.load_checkpoint):
        with refused(opt, InvalidExternalData, "holds 'one' twice"):
            load(path)


@pytest.mark.parametrize(
    ("state_dtype", "offset", "layout", "value"),
    [
        ("float32", 4, "<f", np.nan),
        ("float32", 0, "<f", -np.inf),
        ("float32", 4 * 79, "<f", -1e-9),
        ("bfloat16", 2, "<H", 0x7F80),
        ("bfloat16", 2 * 79, "<H", 0xBF80),
        ("int8", 34, "<H", 0x7F8 - 0x7F),
        ("int8", 44, "<H", 0x7F8 - 0xFF),
        ("int8", 44, "<H", 0x3000 + 0x7F8 - 31),
        ("int8", 44, "<H", 0xF000 + 0x7F8 - 510),
        ("int8", 44, "<H", 0x4000),
        ("int8", 44, "<H", 0xE000),
        ("int8", 34, "<H", 0x1000),
    ],
)
def test_moments_that_would_poison_the_weights(path, state_dtype, offset, layout, value):
    source, opt = (trained(shapes={"w": (40,)}, seed=s, state_dtype=state_dtype) for s in (0, 1))
    source.save(path)
    manifest, start = sections(path.read_bytes())
    patch(path, start - manifest + 160 + offset, layout, value)
    with refused(opt, InvalidExternalData, "'w' has a moment that is NaN"):
        opt.load(path)
    with pytest.raises(InvalidExternalData, match="has a moment"):
        firmstep.load_checkpoint(path)
    opt.load(path, weights_only=True)
    np.testing.assert_array_equal(opt.params["w"], source.params["w"])


def test_state_that_could_not_be_loaded_does_not_replace_a_good_file(path):
    opt, good = trained("nesterov"), path.read_bytes()
    momentum = opt.state["b"]["momentum_buffer"]
    momentum.flags.writeable = True  # no step can leave NaN there, but a stray write can
    momentum[3] = np.nan
    with pytest.raises(InvalidExternalData, match="'b' has a moment"):
        opt.save(path)
    assert path.read_bytes() == good


def in_groups(*groups):
    params = tensors(1)
    return firmstep.AdamW([{"params": {name: params[name] for name in group}} for group in groups])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trained("momentum"), "the algorithm is different.*adamw, not sgd"),
        (lambda: trained("adam"), "the algorithm is different.*adamw, not adam"),
        (lambda: trained("amsgrad"), "amsgrad is different"),
        (lambda: trained(shapes={**SHAPES, "w": (7, 5)}), r"'w' has another shape.*\(5, 7\), not"),
        (lambda: trained(shapes={**SHAPES, "new": (1,)}), "'new' is missing"),
        (lambda: trained(shapes={"w": (5, 7)}), "'b' is in the checkpoint but not"),
        (lambda: trained(frozen={"table": ones(1)}), "no frozen tensor 'table'"),
        (lambda: in_groups(SHAPES, []), "the number of groups.*1, not 2"),
        (lambda: in_groups(["w", "scalar", "empty"], ["b"]), "'b' is in another group"),
    ],
)
def test_a_checkpoint_of_another_optimizer(path, make, message):
    opt = make()
    opt.properties["mine"] = 1
    with refused(opt, InvalidExternalData, message):
        opt.load(path)
    with refused(opt, match=message):
        opt.restore(firmstep.load_checkpoint(path))
    assert opt.properties == {"mine": 1}


def test_files_that_are_not_whole_checkpoints(path):
    opt = trained(seed=1)
    path.write_bytes(path.read_bytes() + b"\n")
    with refused(opt, InvalidExternalData, "after its end"):
        opt.load(path)
    opt.save(path, weights_only=True)
    with refused(opt, InvalidExternalData, "pass weights_only=True"):
        opt.load(path)
    for weights in (tensors(0), {"w": ones(1)}):
        save_file(weights, path)
        with refused(opt, InvalidExternalData, "not a firmstep checkpoint.*firmstep convert"):
            opt.load(path)


def with_state(checkpoint, **changes):
    group = checkpoint.groups[0]
    state = {**group.state, "b": {**group.state["b"], **changes}}
    return replace(checkpoint, groups=[replace(group, state=state)])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: with_state(c, exp_avg=ones(36)), r"exp_avg of 'b' must be float32 of shape"),
        (lambda c: with_state(c, exp_avg_sq=-ones(37)), "'b' has a moment"),
        (lambda c: with_state(c, momentum_buffer=ones(37)), "unexpected keys"),
        (lambda c: with_state(c, max_exp_avg_sq=ones(37)), "the number of moments"),
        (lambda c: with_state(c, step=-1), "step count"),
        (lambda c: replace(c, params={**c.params, "w": np.ones((5, 7))}), "must be float32"),
        (lambda c: replace(c, frozen={"w": f32(1)}), "both a parameter and a frozen"),
        (lambda c: replace(c, groups=c.groups * 2), "in two groups"),
        (lambda c: replace(c, groups=[replace(c.groups[0], lr=-1)]), "'lr' must be"),
        (lambda c: replace(c, groups=[replace(c.groups[0], initial_lr=None)]), "initial_lr must"),
        (lambda c: replace(c, groups=[replace(c.groups[0], name=None)]), "name must be text"),
        (lambda c: replace(c, max_grad_norm=-1), "max_grad_norm"),
        (lambda c: "run.fstep", "expected a Checkpoint"),
    ],
)
def test_a_bad_checkpoint_in_memory(edit, message):
    opt = trained(seed=1)
    with refused(opt, match=message):
        opt.restore(edit(trained().checkpoint()))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"properties": {"p": None}}, "property 'p' must be"),
        ({"properties": {"p": 2**63}}, "property 'p' must be"),
        ({"properties": {"p": "\ud800"}}, "property 'p' must be"),
        ({"properties": {"": 1}}, "needs a name"),
        ({"frozen": {"x" * 1025: ones(1)}}, "needs a name"),
        ({"frozen": {"w": ones(1)}}, "'w' is given twice"),
        ({"frozen": {"f": ones(*[1] * 9)}}, "more than 8 dimensions"),
        ({"frozen": {"f": np.array(["text"])}}, "cannot hold"),
        ({"frozen": {"f": np.ones(2, ">f4")}}, "cannot hold"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, extra, message):
    good = path.read_bytes()
    with pytest.raises(firmstep.InvalidArgument, match=message):
        trained(seed=1).save(path, **extra)
    assert (path.read_bytes(), os.listdir(path.parent)) == (good, [path.name])


def test_a_header_past_the_limit_is_not_written(path):
    shapes = {f"{index:05}" + '"' * 1000: (1,) for index in range(6000)}  # 6 bytes a quote
    with pytest.raises(firmstep.InvalidArgument, match="100 MB of header"):
        firmstep.AdamW(tensors(0, shapes)).save(path)


def test_absurd_sizes_are_refused_under_a_cap_on_memory_and_time(path):
    edits = [(12, "<I", 10**6), (16, "<Q", 2**40), (24, "<Q", 2**40), (168, "<Q", 2**33)]
    files = [path.with_name(f"bad{index}") for index in range(len(edits) + 2)]
    for file, edit in zip(files, edits, strict=False):
        file.write_bytes(path.read_bytes())
        patch(file, *edit)
    for file, start in zip(files[-2:], [b"\xff" * 8, path.read_bytes()], strict=True):
        file.write_bytes(start)
        os.truncate(file, 2**36)  # a hole, which takes no space
    output = run_python(
        """
        import json, resource
        opt = firmstep.SGD([np.ones(1, np.float32)])
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**25,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        refusals = []
        for file in sys.argv[1:]:
            for load in (opt.load, firmstep.load_checkpoint):
                try:
                    load(file)
                except firmstep.InvalidExternalData:
                    refusals.append(file)
        print(json.dumps(refusals))
        """,
        *files,
    )
    assert json.loads(output) == [str(file) for file in files for _ in range(2)]


def test_many_tensors_and_long_lists_of_extras(path):
    count = 20_000
    opt, other = (firmstep.AdamW(list(np.full((count, 1), v, np.float32))) for v in (1, 2))
    frozen = {f"f{index}": np.int8(index % 100) for index in range(count)}
    opt.save(path, frozen=frozen, properties=dict.fromkeys(frozen, 1))
    other.load(path)
    assert (outcome(other), other.frozen, len(other.properties)) == (outcome(opt), frozen, count)


def test_a_newcomers_slips_are_explained(path):
    opt = trained()
    with pytest.raises(firmstep.InvalidArgument, match="expected a Checkpoint"):
        firmstep.save_checkpoint(opt, path)
    checkpoint = opt.checkpoint()
    checkpoint.groups[0].settings["lr"] = 0.5
    with refused(opt, firmstep.InvalidArgument, "initial_lr"):
        opt.restore(checkpoint)
    firmstep.SGD([np.ones(99, np.float32)], momentum=0.9).save(path)
    with pytest.raises(firmstep.MemoryAllocationFailed, match="pass momentum="):
        firmstep.SGD([np.ones(99, np.float32)]).load(path)


def test_every_reason_and_status_has_a_text_of_its_own():
    for kind, text_of in (("reason", lib.fstep_reason_text), ("status", lib.fstep_status_text)):
        codes = [*ffi.typeof(f"fstep_{kind}").elements]
        texts = [ffi.string(text_of(code)) for code in [*codes, max(codes) + 1]]
        assert (len(set(texts)), texts[-1]) == (len(texts), f"unknown {kind}".encode())


def test_records_to_restore_must_be_well_formed_and_have_no_strides():
    opt, summary = trained(), ffi.new("fstep_summary *")
    name, strides = ffi.new("char[]", b"f"), ffi.new("ptrdiff_t[]", 1)
    data, error = ffi.new("float *"), ffi.new("fstep_error *")
    for fields, reason in [
        ({"strides": strides}, lib.FSTEP_NOT_STORABLE),
        ({"rank": 9}, lib.FSTEP_BAD_RANK),
    ]:
        tensor = {"name": name, "data": data, **fields}
        record = ffi.new("fstep_record *", {"kind": lib.FSTEP_FROZEN, "tensor": tensor})
        assert lib.fstep_restore(opt._handle.cdata, ffi.NULL, summary, record, 1, error)
        assert error.reason == reason
