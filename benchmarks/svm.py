"""Kernel SVMs beside scikit-learn-intelex and scikit-learn, each on its best kind of input."""

import logging
import lzma
import math
import statistics
import subprocess
import sys
import time
import warnings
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
        for part, least in (("fit", 1.2), ("predict", 1)):
            least = {"fit": 1.5, "predict": 1.3}[part] if case in DENSE else least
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
    report("fit, geometric mean", math.exp(statistics.mean(map(math.log, ratios))), least=6)


def seconds(call, repeats=1):
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats


def small():
    import sklearn.svm
    from sklearn import datasets

    import forebay.svm

    jobs = {
        "iris": ("SVC", datasets.load_iris(return_X_y=True)),
        "two classes": ("SVC", datasets.load_breast_cancer(return_X_y=True)),
        "regression": ("SVR", datasets.load_diabetes(return_X_y=True)),
        "ten classes": ("SVC", datasets.load_digits(return_X_y=True)),
    }
    for name, (kind, (x, y)) in jobs.items():
        ours, theirs = (getattr(library, kind)() for library in (forebay.svm, sklearn.svm))
        for part, arguments in (("fit", (x[:150], y[:150])), ("predict", (x[:30],))):
            calls = [partial(getattr(model, part), *arguments) for model in (ours, theirs)]
            calls[0]()
            times = alternate({at: partial(seconds, calls[at], 100) for at in range(2)})
            target = {"most": 1.2} if part == "fit" else {}
            report_ratio(f"150 rows, {name}: {part} over scikit-learn's", *times.values(), **target)


def linear():
    """`LinearSVC` gets the loosest tolerance at which its objective is within 1e-4 of ours."""
    from sklearn.datasets import make_classification
    from sklearn.svm import LinearSVC

    from forebay.svm import SVC

    def objective(model, x, y, cost):
        w = model.coef_.toarray()[0] if hasattr(model.coef_, "toarray") else model.coef_[0]
        margins = np.where(y == y.max(), 1, -1) * (x @ w + model.intercept_[0])
        return w @ w / 2 + cost * np.maximum(1 - margins, 0).sum()

    narrow, wide = (
        make_classification(rows, width, n_informative=20, flip_y=0.05, random_state=0)
        for rows, width in ((50_000, 50), (30_000, 300))
    )
    jobs = {
        "a9a": (*load("a9a, C=1")[:2], 1),
        "MNIST": (*load("mnist10k, odd")[:2], 0.1),
        "50,000 made-up rows of 50": (narrow[0] / narrow[0].std(axis=0), narrow[1], 1),
        "30,000 made-up rows of 300": (wide[0] / wide[0].std(axis=0) / 17, wide[1], 1),
    }
    for name, (x, y, cost) in jobs.items():
        if hasattr(x, "indices"):
            x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
        least = objective(ours := SVC(kernel="linear", C=cost).fit(x, y), x, y, cost)
        for tolerance in (0.3, 0.1, 0.03, 0.01, 0.001):
            theirs = LinearSVC(loss="hinge", C=cost, tol=tolerance, max_iter=10**6, random_state=0)
            if objective(theirs.fit(x, y), x, y, cost) < least * (1 + 1e-4):
                break
        runs = {model: partial(seconds, partial(model.fit, x, y)) for model in (theirs, ours)}
        report_ratio(
            f"linear, {name}: LinearSVC's fit over ours", *alternate(runs).values(), least=1
        )


def hard():
    """A large C on a kernel of low rank. scikit-learn needs minutes, so it is stopped early.

    Its time is then too short, and the ratio is a lower bound.
    """
    import sklearn.svm
    from sklearn.datasets import make_classification
    from sklearn.exceptions import ConvergenceWarning

    import forebay.svm

    warnings.simplefilter("ignore", ConvergenceWarning)
    random = np.random.default_rng(0)
    skewed = random.lognormal(size=(900, 5))
    jobs = {
        "linear, C=10,000, 2,000 noisy rows": (
            "SVC",
            {"kernel": "linear", "C": 10_000},
            make_classification(2000, 20, flip_y=0.2, random_state=0),
        ),
        "SVR of degree 4, 900 skewed rows": (
            "SVR",
            {"kernel": "poly", "degree": 4, "coef0": 1, "C": 100},
            (skewed, np.log(skewed).sum(axis=1) + random.normal(size=900)),
        ),
    }
    for name, (kind, options, data) in jobs.items():
        theirs = getattr(sklearn.svm, kind)(**options, max_iter=1_000_000)
        ours = getattr(forebay.svm, kind)(**options).fit(*data)
        runs = {model: partial(seconds, partial(model.fit, *data)) for model in (theirs, ours)}
        times = alternate(runs, min(harness.PAIRS, 3)).values()
        stopped = ", stopped early," * theirs.fit_status_
        report_ratio(f"{name}: scikit-learn{stopped} over ours", *times, least=1)


def grid():
    """The whole command, beside `GridSearchCV` on two processes, with the same folds and grid."""
    from sklearn.datasets import dump_svmlight_file, load_digits
    from sklearn.model_selection import GridSearchCV, PredefinedSplit

    from forebay.svm import SVC
    from forebay.svm._training import folds_of

    jobs = {"digits": ((digits := load_digits()).data / 16, digits.target)}
    for case in ("a9a, C=1", "mnist10k, odd"):
        x, y, *_ = load(case)
        jobs[f"3,000 rows of {CASES[case][0]}"] = x[:3000].toarray(), y[:3000]
    points = {"C": 2.0 ** np.arange(-5, 16, 2), "gamma": 2.0 ** np.arange(-15, 4, 2)}
    for name, (x, y) in jobs.items():
        dump_svmlight_file(x, y, str(data := WORK / "grid"), zero_based=False)
        line = sys.executable, "-m", "forebay", "svm", "grid", "-q", "--plot", f"{data}.png", data
        ours = partial(subprocess.run, line, check=True, capture_output=True, text=True)
        folds = PredefinedSplit(folds_of(y, 5, 0, stratified=True))
        theirs = GridSearchCV(SVC(), points, cv=folds, refit=False, n_jobs=2)
        score = float(ours().stdout.split()[-1].rstrip("%"))
        runs = {
            "theirs": partial(seconds, partial(theirs.fit, x, y)),
            "ours": partial(seconds, ours),
        }
        times = alternate(runs, min(harness.PAIRS, 3))
        report_ratio(f"grid, {name}: GridSearchCV over ours", *times.values(), least=3)
        report(f"grid, {name}: points lost", float(100 * theirs.best_score_ - score), most=0.1)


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
    line = [sys.executable, "-m", "forebay", "svm", "train", "-q", data, WORK / "model"]
    times = [seconds(partial(subprocess.run, line, check=True)) for _ in range(8)]
    report("forebay svm train heart_scale, seconds", statistics.median(times[1:]), most=1.5)


if __name__ == "__main__":
    harness.main(peers, small, linear, hard, grid, working_sets, command, scikit_learn)
