"""Draw docs/convergence.png: a9a with C=100."""

import matplotlib.pyplot as plt
import svm

if __name__ == "__main__":
    x, y, *_ = svm.load(case := "a9a, C=100")
    history = svm.estimator("forebay", case).fit(x, y).history_
    rounds, gap, dual, primal, hinge = (
        [record[name] for record in history]
        for name in ("round", "gap", "dual", "primal", "hinge_loss")
    )
    figure, axes = plt.subplots(1, 3, figsize=(9, 2.6), layout="constrained")
    axes[0].semilogy(rounds, gap)
    axes[1].semilogy(rounds, primal, label="primal")
    axes[1].semilogy(rounds, [-value for value in dual], label="-dual")
    axes[1].legend(frameon=False)
    axes[2].plot(rounds, hinge)
    for chart, title in zip(axes, ("gap", "objectives", "hinge loss"), strict=True):
        chart.set(title=title, xlabel="round")
        chart.spines[["top", "right"]].set_visible(False)
    figure.savefig("docs/convergence.png", dpi=100)
