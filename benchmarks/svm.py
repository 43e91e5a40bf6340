"""Kernel SVMs beside scikit-learn-intelex and scikit-learn, each on its best kind of input."""

import logging
import lzma
import math
import statistics
import subprocess
import sys
import time
from functools import partial

import harness
import numpy as np
import outside
from harness import DATA, WORK, alternate, isolated, report, report_ratio

# The data, C, gamma, the label that stands against the rest, the objective and the score.
CASES = {
    "a9a, C=100": ("a9a", 100, 0.5, None, -294310.71, 0.82698),
    "a9a, C=1": ("a9a", 1, 1 / 123, None, -11596.36, 0.8482),
    "mnist10k, odd": ("mnist10k", 10, 0.02, "odd", -1131.843, 0.9802),
    "mnist10k, ten": ("mnist10k", 10, 0.02, None, None, 0.9652),
    "letter": ("letter", 16, 4, None, None, 0.9796),
    "cadata": ("cadata", 10, 0.5, None, -34874.31, 0.2933),
    "r8": ("r8", 10, 0.5, 2, -538.254, 0.99223),
}
DENSE = {"dense, 1,000 wide": ("dense", 10, 0.001, None, None, None)}


def load(case):
    import scipy.sparse
    from sklearn.datasets import load_svmlight_files, make_classification

    name, _, _, against, *_ = (CASES | DENSE)[case]
    if name == "dense":
        x, y = make_classification(16_000, 1000, n_informative=60, n_redundant=600, random_state=0)
        x /= x.std(axis=0)
        return x[:12_000], y[:12_000], x[12_000:], y[12_000:]
    if not (kept := WORK / f"{name}.npz").exists():
        files = [lzma.open(DATA / f"svm/{name}.{part}.xz") for part in ("train", "test")]  # noqa: SIM115
        x, y, test_x, test_y = load_svmlight_files(files)
        scipy.sparse.save_npz(kept, scipy.sparse.vstack([x, test_x]), compressed=False)
        np.savez(WORK / f"{name}-labels.npz", y, test_y)
    x, labels = scipy.sparse.load_npz(kept), list(np.load(WORK / f"{name}-labels.npz").values())
    y, test_y = (y % 2 if against == "odd" else y == against if against else y for y in labels)
    return x[: len(y)], y + 0.0, x[len(y) :], test_y + 0.0


def estimator(library, case, **options):
    name, cost, gamma, *_ = (CASES | DENSE)[case]
    module = __import__(f"{library}.svm", fromlist=["SVC"])
    options |= {} if library == "forebay" else {"cache_size": 2000}
    return (module.SVR if name == "cadata" else module.SVC)(C=cost, gamma=gamma, **options)


def measure(library, case, dense, options=None):
    x, y, test_x, test_y = load(case)
    if dense and hasattr(x, "toarray"):
        x, test_x = x.toarray(), test_x.toarray()
    messages = []
    if library == "sklearnex":
        import sklearnex  # noqa: F401

        x, test_x = x.astype(np.float32), test_x.astype(np.float32)
        (handler := logging.Handler()).emit = lambda record: messages.append(record.getMessage())
        logging.getLogger("sklearnex").handlers = [handler]
        logging.getLogger("sklearnex").setLevel(logging.INFO)
    model = estimator(library, case, **options or {})
    if library != "sklearn":  # Load the libraries and the kernels.
        estimator(library, case).fit(x[:3000], y[:3000]).predict(test_x[:100])
    with outside.growth() as grown:
        started = time.perf_counter()
        model.fit(x, y)
        fitted = time.perf_counter()
    found = model.predict(test_x)
    ended = time.perf_counter()
    assert library != "sklearnex" or (messages and not any("fallback" in m for m in messages))
    return {
        "fit": fitted - started,
        "predict": ended - fitted,
        "score": np.mean((found - test_y) ** 2 if case == "cadata" else found == test_y),
        "objective": float(np.sum(getattr(model, "objective_", 0))),
        "rounds": len(getattr(model, "history_", [])),
        "grown": grown[0] / 1e6,
        "peak": outside.peak_bytes() / 1e6,
    }


def peers():
    ratios = []
    for case, (name, *_, objective, score) in (CASES | DENSE).items():
        # intelex is faster on dense input, but for text. Ours takes the data as it comes.
        runs = {
            "theirs": partial(isolated, measure, "sklearnex", case, name != "r8"),
            "ours": partial(isolated, measure, "forebay", case, False),
        }
        theirs, ours = alternate(runs, 3).values()
        for part, least in (("fit", 1.2 if case in CASES else None), ("predict", 1)):
            times = ([run[part] for run in runs] for runs in (theirs, ours))
            ratio = report_ratio(f"{case}: intelex's {part} over ours", *times, least=least)
            ratios += [ratio] * (part == "fit" and case in CASES)
        if objective:
            report(
                f"{case}: error of the objective",
                abs(ours[0]["objective"] / objective - 1),
                most=1e-5,
            )
        report(
            f"{case}: error of the score",
            abs(ours[0]["score"] - (score or theirs[0]["score"])),
            most=1e-3,
        )
        if name == "a9a":
            report(
                f"{case}: peak MB",
                ours[0]["peak"],
                most=400,
                detail=f"intelex {theirs[0]['peak']:.0f}",
            )
    report("fit, geometric mean", math.exp(statistics.mean(map(math.log, ratios))), least=3)


def scikit_learn():
    for case, (name, *_) in CASES.items():
        theirs, ours = (
            isolated(measure, library, case, name in ("letter", "cadata"))
            for library in ("sklearn", "forebay")
        )
        report_ratio(f"{case}: scikit-learn's fit over ours, once", [theirs["fit"]], [ours["fit"]])


def working_sets():
    settings = [{"working_set_size": size} for size in (64, 256, 1024, 2048, 4096)]
    for options in (*settings, {"memory": "64MB"}):
        found = isolated(measure, "forebay", "a9a, C=100", False, options)
        report(
            f"a9a, {options}: seconds",
            found["fit"],
            detail=f"{found['rounds']} rounds, {found['grown']:.0f} MB",
        )


def command():
    (data := WORK / "heart_scale").write_bytes(
        lzma.decompress((DATA / "svm/heart_scale.xz").read_bytes())
    )
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "forebay", "svm", "train", "-q", data, WORK / "model"],
            check=True,
        )
        seconds.append(time.perf_counter() - started)
    report("forebay svm train heart_scale, seconds", statistics.median(seconds[1:]), most=1.5)


if __name__ == "__main__":
    harness.main(peers, working_sets, command, scikit_learn)
