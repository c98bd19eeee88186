"""`eval` and `predict` agree with NumPy, and answer in the user's words."""

import csv
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy.special import expit, softmax
from sklearn.datasets import load_iris
from sklearn.metrics import confusion_matrix, log_loss

from commands.models import ACTIVITIES, HEADER, sensor_log, write_csv, write_linear
from firmstep.cli import main

LOG = sensor_log(1, rows=45)
X = np.array([row[1:4] for row in LOG])


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        ("Identity", "cross_entropy"),
        ("Softmax", "cross_entropy"),
        ("Identity", "binary_cross_entropy"),
        ("Sigmoid", "binary_cross_entropy"),
    ],
)
def test_a_classifier_ends_in_logits_or_in_probabilities(last, loss, run):
    classes = ["c", "a", "b"] if loss == "cross_entropy" else ["yes", "no"]
    scores = X @ write_linear("m.onnx", [3], 3 if len(classes) == 3 else 1, last)
    chances = softmax(scores, 1) if len(classes) == 3 else expit(np.hstack([-scores, scores]))
    labels, best = np.arange(45) % len(classes), chances.argmax(axis=1)
    write_csv("t.csv", [[*x, classes[n]] for x, n in zip(X, labels, strict=True)], HEADER[1:])
    options = f"m.onnx t.csv --loss {loss} --columns a? --classes {' '.join(classes)}"
    measured = run(f"eval {options} --label activity")
    assert measured["loss"] == pytest.approx(log_loss(labels, chances), rel=1e-6)
    assert measured["accuracy"] == np.mean(best == labels)
    assert measured["confusion"] == confusion_matrix(labels, best).tolist()
    names, found, rows = zip(*run(f"predict {options}")["rows"], strict=True)
    assert (names, rows) == (tuple(classes[n] for n in best), tuple(range(1, 46)))
    np.testing.assert_allclose(found, chances.max(axis=1), atol=1e-6)


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_the_scores_of_all_examples_are_never_held_at_once(command, run):
    rows, classes = 8000, 200
    write_linear("m.onnx", [3], classes)
    run("compile m.onnx --loss cross_entropy --batch-size 8")
    np.savez("t.npz", x=np.ones((rows, 3), "f"), y=np.arange(rows) % classes)
    tracemalloc.start()
    try:
        run(f"{command} m.fprog t.npz --inputs x" + " y" * (command == "eval"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * rows * classes


def test_a_trained_onnx_model_remembers_its_data_and_keeps_its_metadata(run):
    model = onnx.load("net.onnx")
    onnx.helper.set_model_props(model, {"licence": "mine"})
    onnx.save(model, "net.onnx")
    line = "--label activity --loss cross_entropy --batch-size 8 --epochs 5 --lr 0.05"
    run(f"train net.onnx log.csv {line} --output out.onnx")
    assert onnx.load("out.onnx").metadata_props[0].value == "mine"
    run("compile out.onnx --output again.fprog")
    write_csv("new.csv", [[7, *x[::-1]] for x in X], ["id", "AZ", " ay", "ax"])
    write_csv("clean.csv", LOG)
    expected = run("predict out.fprog clean.csv")
    assert run("predict out.onnx new.csv") == run("predict again.fprog new.csv") == expected
    assert np.mean([a[0] == b[4] for a, b in zip(expected["rows"], LOG, strict=True)]) > 0.9


def test_numbers_are_predicted_under_the_names_of_their_columns(run):
    write_linear("m.onnx", [3], 2)
    targets = X @ [[1, 0], [-2, 1], [0, 3]]
    write_csv("t.csv", np.hstack([X, targets]), ["a", "b", "c", "north", "east"])
    run("train m.onnx t.csv --label north east --loss mse --epochs 200 --lr 0.1 --weight-decay 0")
    predicted = run("predict m.trained.onnx t.csv")
    assert predicted["columns"] == ["north", "east", "row"]
    np.testing.assert_allclose(np.array(predicted["rows"])[:, :2], targets, atol=1e-3)
    measured = run("eval m.trained.onnx t.csv")
    assert measured.keys() == {"examples", "loss"}
    assert run("eval m.trained.onnx t.csv --label east north") == measured


def test_labels_stay_text_in_a_spreadsheet_and_on_a_terminal(run, capsys):
    names = dict(zip(ACTIVITIES, ['=HYPERLINK("x")', "-1", "@a;=1\x1b[2J"], strict=True))
    write_csv("t.csv", [[*row[:4], names[row[4]]] for row in LOG], [*HEADER[:4], "+label"])
    run("train net.fprog t.csv --label +label --epochs 20 --lr 0.05")
    run("predict net.trained.fprog t.csv --output p.csv")
    lines = Path("p.csv").read_text().splitlines()
    for separator in ",;":
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]
    written = {row[0] for row in csv.reader(lines)}
    assert written == {"'+label", '\'=HYPERLINK("x")', "-1", "'@a;=1\x1b[2J"}
    for line in ("predict MODEL t.csv", "eval MODEL t.csv", "inspect MODEL"):
        assert main(line.replace("MODEL", "net.trained.fprog").split()) == 0
        printed = "".join(capsys.readouterr())
        assert r"\x1b[2J" in printed and "\x1b" not in printed


def test_predictions_are_as_private_as_the_data(run):
    Path("log.csv").chmod(0o600)
    run("predict out.fprog log.csv --output p.csv")
    assert Path("p.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval out.fprog swim.csv", "data row 46, column 'activity': 'swim' is none of"),
        ("predict out.fprog narrow.csv", "narrow.csv has no column 'az'"),
        ("predict net.fprog bare.csv", "bare.csv starts with numbers; add a header"),
        ("predict out.fprog log.csv --output swim.csv", "swim.csv exists; give --force"),
        ("predict out.fprog log.csv --output log.csv --force", "cannot replace the data"),
    ],
)
def test_bad_input_is_named_and_no_file_changes(line, message, refusal):
    write_csv("swim.csv", [*LOG, ["10:00", 1, 2, 3, "swim"]])
    write_csv("narrow.csv", X[:, :2], HEADER[1:3])
    np.savetxt("bare.csv", X, delimiter=",")
    assert message in refusal(line)


def test_an_export_from_scikit_learn_brings_its_classes(run):
    iris = load_iris()
    table = np.column_stack([iris.data, iris.target_names[iris.target]])
    write_csv("iris.csv", table[:100], [*"abcd", "kind"])  # which lacks one of the model's classes
    model = Path(__file__).parents[1] / "engine/onnx_models/exports/sklearn_mlp.onnx"
    line = "--label kind --loss cross_entropy --epochs 30 --lr 0.02 --output iris.onnx"
    run("train", str(model), "iris.csv", *line.split())
    measured = run("eval iris.onnx iris.csv")
    assert measured["accuracy"] > 0.9 and measured["classes"] == iris.target_names.tolist()


@pytest.mark.parametrize("options", ["--columns a?", "--columns az ay ax", "--classes"])
def test_the_same_names_in_another_order_keep_the_trained_order(options, run):
    write_csv("clean.csv", LOG)
    write_csv("turned.csv", [row[::-1] for row in LOG], HEADER[::-1])
    classes = ACTIVITIES if options == "--classes" else []
    assert run(f"eval out.fprog turned.csv {options}", *classes) == run("eval out.fprog clean.csv")


def test_a_pattern_reads_a_validation_file_in_the_order_of_the_training_file(run):
    write_csv("clean.csv", LOG)
    write_csv("turned.csv", [row[::-1] for row in LOG], HEADER[::-1])
    line = "train net.fprog log.csv --label activity --columns a? --force --validation"
    assert run(line, "turned.csv") == run(line, "clean.csv")


def test_other_columns_may_stand_in_for_the_trained_ones(run):
    write_csv("clean.csv", LOG)
    write_csv("renamed.csv", LOG, ["time", "gx", "gy", "gz", "activity"])
    assert run("eval out.fprog renamed.csv --columns g?") == run("eval out.fprog clean.csv")


def test_naming_the_classes_makes_a_model_a_classifier(run):
    line = "predict net.onnx log.csv --columns a? --classes a b c"
    assert run(line) == run(f"{line} --loss cross_entropy")
