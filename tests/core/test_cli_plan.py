import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import firmstep
from firmstep.cli import main

ORT_FILES = Path(__file__).parents[1] / "ort_adapter/files"
ORT_SHAPES = {"fc1.weight": [13, 8], "fc1.bias": [13], "fc2.weight": [3, 13], "fc2.bias": [3]}
SHAPES = {"body.weight": (40, 50), "body.lora_a": (4, 50), "head[0].bias": (7,), "scale": ()}


@pytest.fixture
def model(tmp_path):
    tensors = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    save_file(tensors | {"positions": np.arange(9)}, tmp_path / "model", metadata={"a": "b"})
    return tmp_path / "model"


@pytest.fixture
def plan(capsys):
    def run(*arguments, status=0):
        assert main(["plan", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        text = printed.err if status else printed.out
        return json.loads(text) if "--json" in arguments else text

    return run


def safetensors_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("options", "kind", "settings"),
    [
        ("", firmstep.AdamW, {}),
        ("--amsgrad --state-dtype int8", firmstep.AdamW, {"amsgrad": True, "state_dtype": "int8"}),
        ("--algorithm adam --amsgrad", firmstep.Adam, {"amsgrad": True}),
        ("--algorithm SGD", firmstep.SGD, {}),
        ("--algorithm sgd --momentum 0.9", firmstep.SGD, {"momentum": 0.9}),
    ],
)
def test_the_planned_size_works_and_one_byte_less_does_not(plan, model, options, kind, settings):
    nbytes = plan(model, "--groups", 4, *options.split(), "--json")["nbytes"]
    groups = [{"params": {name: np.ones(shape, np.float32)}} for name, shape in SHAPES.items()]
    assert kind(groups, budget=nbytes, **settings).memory.used == nbytes
    with pytest.raises(firmstep.MemoryAllocationFailed):
        kind(groups, budget=nbytes - 1, **settings)


def test_it_shows_where_the_bytes_go_and_what_fits(plan, model):
    text = plan(model, "--budget", "8KiB")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "body.weight 40 x 50 16,000 B 15.6 KiB" in lines
    assert "Not trained: 1 of the tensors, with 9 values." in lines
    assert "does not fit in 8 KiB" in text
    assert [line.split()[0] for line in lines if line.endswith(" fits")][:1] == [
        'state_dtype="int8"'
    ]
    nbytes = plan(model, "--json")["nbytes"]
    assert [plan(model, "--budget", n, "--json")["fits"] for n in (nbytes, nbytes - 1)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("--train *lora_*", {"body.lora_a"}),
        ("--train body.* --train scale --freeze *.weight", {"body.lora_a", "scale"}),
        ("--train head[0].bias", {"head[0].bias"}),
        ("--train *", set(SHAPES)),
    ],
)
def test_patterns_choose_the_trainable_names(plan, model, options, names):
    assert set(plan(model, *options.split(), "--json")["trainable"]) == names


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--train lora", "'lora' matches no floating-point tensor"),
        ("--freeze typo*", "'typo*' matches no"),
        ("--freeze *", "every tensor is frozen"),
        ("--budget 64M", "ambiguous"),
        ("--groups 0", "--groups must be from 1 to 4"),
        ("--momentum 0.9", "AdamW has no setting 'momentum'"),
        ("--algorithm sgd --momentum 1", "momentum must be"),
    ],
)
def test_a_bad_option_names_its_cause(plan, model, options, cause):
    assert cause in plan(model, *options.split(), status=1)


def test_shards_add_up(plan, model, tmp_path):
    save_file({"more": np.ones(5, np.float16)}, tmp_path / "shard")
    assert set(plan(model, tmp_path / "shard", "--json")["trainable"]) == {*SHAPES, "more"}
    assert "stored as float16 must become float32" in plan(model, tmp_path / "shard")
    assert "already has" in plan(model, model, status=1)


def test_an_index_stands_for_its_shards(plan, model, tmp_path):
    """As in Hugging Face's cache, the index and the shards are links to files of other names."""
    save_file({"more": np.ones(5, np.float16)}, tmp_path / "shard")
    places = {**dict.fromkeys([*SHAPES, "positions"], "1.safetensors"), "more": "2.safetensors"}
    (tmp_path / "index").write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    (folder := tmp_path / "snapshot").mkdir()
    for link, file in {
        "i.json": "index",
        "1.safetensors": "model",
        "2.safetensors": "shard",
    }.items():
        (folder / link).symlink_to(f"../{file}")
    assert plan(folder / "i.json", "--json") == plan(model, tmp_path / "shard", "--json")


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ({"weight_map": {"scale": "absent"}}, "absent: No such file"),
        ({"weight_map": {"other": "model"}}, "model lacks 'other'"),
        ({"weight_map": {"scale": "../model"}}, "outside its folder"),
        ({"weight_map": {"scale": "/model"}}, "outside its folder"),
        ({"weight_map": {"scale": "index.json"}}, "is a JSON file"),
        ({"weight_map": {"scale": 1}}, "no index"),
        ({"hidden_size": 64}, "no index"),
    ],
)
def test_a_bad_index_names_its_cause(plan, model, tmp_path, index, cause):
    (tmp_path / "index.json").write_text(json.dumps(index))
    assert cause in plan(tmp_path / "index.json", status=1)


@pytest.mark.parametrize(
    ("file", "trainable"),
    [
        ("initial.ckpt", ORT_SHAPES),
        ("external.ckpt", ORT_SHAPES),
        ("step5_frozen.ckpt", ["fc2.weight", "fc2.bias"]),
    ],
)
def test_onnx_runtimes_files(plan, file, trainable):
    found = plan(ORT_FILES / file, "--json")["trainable"]
    assert found == {name: ORT_SHAPES[name] for name in trainable}


def test_our_checkpoint_plans_its_parameters_and_not_their_moments(plan, tmp_path):
    params = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    optimizer = firmstep.AdamW(params)
    optimizer.save(tmp_path / "run", frozen={"base": np.ones(3, np.float16)}, properties={"a": 0.5})
    assert plan(tmp_path / "run", "--json")["nbytes"] == optimizer.memory.used
    assert plan(tmp_path / "run", "--train", "base", "--json")["trainable"] == {"base": [3]}


def test_a_nominal_checkpoint_has_no_shapes(plan):
    assert "give its training model" in plan(ORT_FILES / "nominal.ckpt", status=1)


def test_an_onnx_model_names_the_extra_that_it_needs(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "`onnx` extra" in plan(ORT_FILES / "training_model.onnx", status=1)


def test_the_other_files_need_no_optional_library(model):
    hide = "import sys; sys.modules.update(onnx=None, flatbuffers=None, safetensors=None)"
    script = f"{hide}; from firmstep.cli import main; sys.exit(main())"
    files = [model, ORT_FILES / "initial.ckpt"]
    assert b"8 tensors" in subprocess.check_output([sys.executable, "-c", script, "plan", *files])


def header_for(shape, end=2**30):
    return safetensors_header({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}})


def test_the_weights_are_not_read(plan, tmp_path):
    start = header_for([2**28])
    with open(tmp_path / "large", "wb") as file:
        file.write(start)
        file.truncate(len(start) + 2**30)
    plan(ORT_FILES / "initial.ckpt")  # does the imports
    tracemalloc.start()
    try:
        assert plan(tmp_path / "large", "--json")["state_bytes"] == 2**31
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"some text", "is not a safetensors, ONNX or checkpoint file"),
        (b"PK\x03\x04" + bytes(60), "is a zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (safetensors_header({"w": {}})[:-1], "is truncated"),
        (safetensors_header({"w": {}})[:-1] + b"]", "is not JSON"),
        (header_for([-1]), "'w' has no valid"),
        (header_for([0] * 9, 0), "more than 8 dimensions"),
        (header_for([2**40] * 2), "absurd shape"),
        (safetensors_header({}), "no floating-point tensors"),
    ],
)
def test_a_bad_file_names_its_cause(plan, tmp_path, content, cause):
    (tmp_path / "bad").write_bytes(content)
    assert cause in plan(tmp_path / "bad", status=1)


def test_damage_never_ends_in_a_traceback(tmp_path, capsys):
    whole, rng = (ORT_FILES / "initial.ckpt").read_bytes(), np.random.default_rng(0)
    statuses = set()
    for at in rng.integers(len(whole), size=100):
        for damaged in whole[:at], whole[:at] + rng.bytes(2) + whole[at + 2 :]:
            (tmp_path / "bad").write_bytes(damaged)
            statuses.add(main(["plan", str(tmp_path / "bad")]))
    assert statuses == {0, 1}


def test_no_name_gets_into_the_c_header(plan, tmp_path):
    save_file({'*/\n#error "é': np.ones(3, np.float32)}, tmp_path / "model")
    header = plan(tmp_path / "model", "--c-header")
    assert "#error" not in header
    assert "1 * FSTEP_TENSOR_BYTES(1, 13, 3, 2, FSTEP_FLOAT32)" in header
