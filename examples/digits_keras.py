"""Train a small network on scikit-learn's digits with Lion, through Keras's `fit`."""

import math

import digits
import keras

import lion_tf
from lion_core import Schedule

EPOCHS = 20
BATCH_SIZE = 64


def main() -> None:
    keras.utils.set_random_seed(0)
    train_x, train_y, test_x, test_y = digits.load()
    steps = EPOCHS * math.ceil(len(train_x) / BATCH_SIZE)

    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    )
    optimizer = lion_tf.Lion(
        learning_rate=3e-3,
        weight_decay=0.1,
        no_decay=["bias"],
        schedule=Schedule("cosine", steps, warmup_steps=20),
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])
    model.fit(train_x, train_y, batch_size=BATCH_SIZE, epochs=EPOCHS, verbose=0)

    _, accuracy = model.evaluate(test_x, test_y, verbose=0)
    print(f"held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
