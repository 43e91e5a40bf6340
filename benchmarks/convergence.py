"""Draw docs/convergence.png: a9a with C=100."""

from pathlib import Path

import svm

from forebay.svm._history import plot

if __name__ == "__main__":
    x, y, *_ = svm.load(case := "a9a, C=100")
    model = svm.estimator("forebay", case).fit(x, y)
    plot({"": model.history_}, model.tol, Path("docs/convergence.png"))
