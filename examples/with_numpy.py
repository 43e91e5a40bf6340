"""A consumer with no torch. For JAX, pass the same batches to a jitted step as they are."""

import tempfile

import numpy as np
from sklearn.datasets import load_digits

import forebay as fb

if __name__ == "__main__":
    x, y = load_digits(return_X_y=True)
    weights = np.zeros((64, 10))
    with tempfile.TemporaryDirectory() as folder:
        train, test = fb.pack((x / 16, y), folder).split(0.2)
        # drop_last keeps every batch one shape, so that JAX compiles once.
        loader = fb.Loader(train, 32, shuffle=True, drop_last=True, output="numpy")
        for _ in range(10):
            for rows, labels in loader:
                odds = np.exp(rows @ weights)
                weights -= rows.T @ (odds / odds.sum(1, keepdims=True) - np.eye(10)[labels]) / 64
        ((rows, labels),) = fb.Loader(test, len(test), output="numpy")
    print(f"accuracy: {np.mean((rows @ weights).argmax(1) == labels):.1%}")
