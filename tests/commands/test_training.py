"""`compile` and `train` on programs and ONNX models, and `plan` and `inspect` on programs."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import firmstep
from commands.models import ACTIVITIES, HEADER, sensor_log, write_csv, write_linear
from firmstep.cli import main

CLASSES = sorted(ACTIVITIES)
TRAIN = "train net.fprog log.csv --label activity"


def arrays(log):
    x = np.array([row[1:4] for row in log], np.float32)
    return x, np.array([CLASSES.index(row[4]) for row in log])


def weights(path):
    if path.endswith(".onnx"):
        tensors = onnx.load(path).graph.initializer
        return {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in tensors}
    return of_session(firmstep.load_program(path).session())


def of_session(session):
    return {name: values.tolist() for name, values in session.module.parameters.items()}


def test_compile_takes_its_options_and_plan_and_inspect_read_the_result(run):
    write_linear("wide.onnx", ["columns"], 3)
    line = "compile wide.onnx --loss mse --input-shape 3 --batch-size 5 --train *bias --budget 2KiB"
    compiled = run(f"{line} --optimizer sgd --momentum 0.9 --state-dtype bfloat16")
    settings = {"optimizer": "sgd", "state_dtype": "bfloat16", "momentum": 0.9, "budget": 2048}
    example = np.ones((5, 3), "f"), np.ones((5, 3), "f")
    expected = firmstep.compile("wide.onnx", example, loss="mse", train=["*bias"], **settings)
    assert Path("wide.fprog").read_bytes() == expected.image.data.tobytes()
    assert compiled["nbytes"] == expected.plan.nbytes
    planned = run(f"plan wide.fprog --budget {expected.plan.nbytes - 1} --plot plan.png")
    assert (planned["trainable"], planned["fits"]) == ({"head_bias": [3]}, False)
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")
    inspected = run("inspect out.fprog")
    assert (inspected["columns"], inspected["classes"]) == (HEADER[1:4], CLASSES)
    assert inspected["params"]["head_weight"] == {"dtype": "float32", "shape": [3, 3]}


def test_frozen_weights_can_be_stored_in_a_byte_each(run):
    write_linear("big.onnx", [400], 200)
    line = "compile big.onnx --loss mse --train *bias --force"
    assert run(f"{line} --frozen-dtype int8")["program_bytes"] < run(line)["program_bytes"] / 2


def test_a_program_a_model_and_python_train_to_the_same_bits(run):
    options = "--label activity --epochs 3 --lr 0.05 --schedule cosine --seed 4 --accumulate 2"
    write_csv("odd.csv", log := sensor_log(rows=97))
    result = run(f"train net.fprog odd.csv {options}")
    run(f"train net.onnx odd.csv {options} --loss cross_entropy --batch-size 8 --budget 4KiB")
    schedule = firmstep.CosineSchedule(total_steps=21)
    session = firmstep.load_program("net.fprog").session(lr=0.05, schedule=schedule, accumulate=2)
    assert result["losses"] == session.fit(*arrays(log), epochs=3, seed=4)
    assert weights("net.trained.fprog") == weights("net.trained.onnx") == of_session(session)


def test_the_figures_of_each_epoch_are_shown_and_drawn(run, capsys):
    write_csv("other.csv", [row[::-1] for row in sensor_log(1, rows=50)], HEADER[::-1])
    line = f"{TRAIN} --epochs 2 --lr 0.02 --validation other.csv --plot curves.svg"
    result, measured = run(line), run("eval net.trained.fprog other.csv")
    assert result["validation_losses"][-1] == pytest.approx(measured["loss"], rel=1e-6)
    assert result["accuracies"][-1] == pytest.approx(measured["accuracy"])
    assert "Validation accuracy" in Path("curves.svg").read_text()
    assert main([*line.split(), "--force"]) == 0
    printed = capsys.readouterr()
    assert f"validation loss {measured['loss']:.4g}, accuracy" in printed.out.splitlines()[1]
    assert "moments" in printed.err and "24/24" in printed.err


@pytest.mark.parametrize("output", ["run.fprog", "run.onnx"])
def test_a_resumed_run_replaces_its_own_output_and_no_other(output, run, refusal):
    line = "train net.onnx log.csv --label activity --loss cross_entropy --validation 0.2"
    unbroken = run(f"{line} --epochs 3 --output whole{Path(output).suffix}")
    line += " --checkpoint run.fstep"
    run(f"{line} --output {output}")
    resumed = run(f"{line} --output {output} --epochs 3")
    assert resumed["validation_losses"] == unbroken["validation_losses"]
    assert Path(output).read_bytes() == Path(unbroken["output"]).read_bytes()
    assert "--force" in refusal(f"{line} --output net.fprog --epochs 4")


@pytest.mark.parametrize("model", ["net.fprog", "day.fprog"])
def test_the_next_days_data_keeps_the_moments_columns_and_classes(model, run, refusal):
    run(f"{TRAIN} --checkpoint run.fstep --output day.fprog")
    second = [row for row in sensor_log(1) if row[4] != CLASSES[0]]
    write_csv("day2.csv", [row[::-1] for row in second], HEADER[::-1])
    write_csv("whole.csv", sensor_log(1))
    assert "--new-data" in refusal(f"{TRAIN.replace('log', 'whole')} --checkpoint run.fstep")
    line = f"train {model} day2.csv --checkpoint run.fstep --new-data --output day.fprog"
    assert run(line)["steps"] == run(line)["steps"] == 12 + 8

    session = firmstep.load_program("net.fprog").session()
    session.fit(*arrays(sensor_log()))
    optimizer, session = session.optimizer, firmstep.load_program("net.fprog").session()
    session.optimizer.restore(optimizer.checkpoint())
    session.fit(*arrays(second))
    assert weights("day.fprog") == of_session(session)


def test_new_data_does_not_put_a_checkpoint_into_another_model(run, refusal):
    run(f"{TRAIN} --checkpoint run.fstep")
    run("train out.fprog log.csv --output other.fprog")
    write_csv("day2.csv", sensor_log(1))
    line = "train other.fprog day2.csv --checkpoint run.fstep --new-data"
    assert "differs in its model" in refusal(line)


def test_arrays_may_have_text_labels_or_the_numbers_of_classes(run, refusal):
    x, labels = arrays(sensor_log())
    np.savez("text.npz", x=x, y=np.array(CLASSES)[labels])
    np.savez("numbers.npz", x=x, y=labels)
    np.savez("from one.npz", x=x, y=labels + 1)
    run("train net.fprog text.npz --epochs 5 --lr 0.05")
    assert weights("net.trained.fprog") == weights("out.fprog")
    assert run("eval out.fprog numbers.npz") == run(
        "eval net.trained.fprog log.csv --label activity"
    )
    run("train net.fprog --output one.fprog", "from one.npz")
    assert "y[32]: '0' is none of the model's classes" in refusal("eval one.fprog numbers.npz")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile net.onnx --output new.fprog", "give --loss"),
        ("compile net.onnx --loss mse", "net.fprog exists; give --force"),
        ("compile net.onnx --loss mse --output log.csv --force", "must be a .fprog file"),
        ("compile net.onnx --loss mse --force --budget 100", "budget"),
        ("compile net.onnx --loss mse --force --input-shape 4", "has the shape (rows, 3)"),
        ("compile open.onnx --loss mse", "give --input-shape"),
        ("compile net.fprog", "is not an ONNX model, but a firmstep program"),
        ("compile out.fprog --c-folder c", "firmstep.load_program(...).save_c_folder(...)"),
        (f"{TRAIN} --checkpoint run --output net.fprog", "or add --new-data"),
        ("compile m.keras", 'model.export("model.onnx", format="onnx")'),
        ("train m.tflite log.csv", "python -m tf2onnx.convert"),
        ("eval m.pte log.csv", "but an ExecuTorch program; export the model to ONNX"),
        ("train net.fprog log.csv", "give --label, as one of the columns 'time', 'ax'"),
        ("train net.fprog log.xlsx", "is a workbook"),
        (f"{TRAIN} --loss mse", "--loss applies to an ONNX model"),
        (f"{TRAIN} --budget 100", "but the budget is 100 B"),
        (f"{TRAIN} --batch-size 9", "batches of 1 to 8, not of 9"),
        (f"{TRAIN} --columns ax ay", "takes 3 values for each example"),
        (f"{TRAIN} --columns ax ay activity", "'activity' is the label"),
        (f"{TRAIN} --classes a b", "has 3 classes"),
        (f"{TRAIN} --inputs x y", "--inputs applies to a .npz"),
        (f"{TRAIN} --validation 20", "between 0 and 1"),
        (f"{TRAIN} --validation 0.001", "and 0 to validate with"),
        (f"{TRAIN} --output out.fprog", "out.fprog exists; give --force"),
        (f"{TRAIN} --output out.onnx", "must be a .fprog file"),
        (f"{TRAIN} --plot old.png", "old.png exists; give --force"),
        (f"{TRAIN} --new-data", "needs the --checkpoint"),
        (f"{TRAIN} --new-data --checkpoint run --schedule cosine", "needs --schedule constant"),
        ("plan net.fprog --state-dtype int8", "cannot change a compiled program"),
        ("plan net.fprog --plot old.png", "old.png exists; give --force"),
        ("plan net.onnx --plot plan.png", "--plot needs a .fprog"),
    ],
)
def test_bad_input_is_named_and_no_file_changes(line, message, refusal):
    write_linear("open.onnx", ["columns"], 3)
    for name, content in {"m.tflite": b"....TFL3", "m.pte": b"....ET12", "old.png": b"."}.items():
        Path(name).write_bytes(content)
    for name in ("m.keras", "log.xlsx"):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("metadata.json", "{}")
    assert message in refusal(line)
