"""Makes the files in this folder. It needs tensorflow-cpu, keras, tf2onnx and skl2onnx."""

from pathlib import Path

import keras
import numpy as np
import onnx
from keras import layers
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

FOLDER = Path(__file__).parent


def from_scikit_learn():
    iris = load_iris()
    x, y = iris.data.astype(np.float32), iris.target
    network = {"hidden_layer_sizes": [6], "max_iter": 30, "random_state": 0}
    models = {
        "mlp": ([StandardScaler(), MLPClassifier(**network)], iris.target_names[y]),
        "binary_mlp": ([MLPClassifier(**network)], y // 2),
        "mlp_regressor": ([StandardScaler(), MLPRegressor(**network)], y),
        "logistic": ([SimpleImputer(), MinMaxScaler(), LogisticRegression()], y),
        "binary_logistic": ([StandardScaler(), LogisticRegression()], y // 2),
        "ridge": ([Ridge()], y),
    }
    for name, (steps, targets) in models.items():
        model = make_pipeline(*steps).fit(x, targets)
        onnx.save(to_onnx(model, x[:1]), FOLDER / f"sklearn_{name}.onnx")


def from_keras():
    keras.utils.set_random_seed(0)
    models = {
        "conv": [
            keras.Input((8, 8, 1)),
            layers.Rescaling(1 / 16),
            layers.Conv2D(4, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.SeparableConv2D(4, 3, strides=2, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dropout(0.2),
            layers.Dense(3, activation="softmax"),
        ],
        "dense": [
            keras.Input((4,)),
            layers.Rescaling([1.2, 2.3, 0.6, 1.3], offset=[-7, -7, -2, -1.5]),
            layers.Dense(6, activation="silu"),
            layers.LayerNormalization(),
            layers.Dense(1, activation="sigmoid"),
        ],
        "lstm": [keras.Input((5, 3)), layers.LSTM(4), layers.Dense(3, activation="softmax")],
        "gru": [keras.Input((5, 3)), layers.GRU(4), layers.Dense(3, activation="softmax")],
    }
    for name, stack in models.items():
        model = keras.Sequential(stack, name=name)
        x = np.random.default_rng(0).normal(size=(32, *model.input_shape[1:]))
        model.compile("adam", "mse")
        model.fit(x, np.eye(32, model.output_shape[1]), verbose=0)
        model.export(FOLDER / f"keras_{name}.onnx", format="onnx", verbose=False)


if __name__ == "__main__":
    from_scikit_learn()
    from_keras()
