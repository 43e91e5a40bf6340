"""Probabilities: Platt's sigmoid for each pair (Lin, Lin and Weng), coupled (Wu, Lin and Weng)."""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel

_LEAST = 1e-7


def fit_sigmoid(decisions: Array, y: Array) -> tuple[float, float]:
    """A and B of P(y = 1) = 1 / (1 + exp(A × decision + B)), by Newton's method."""
    positives, negatives = int((y > 0).sum()), int((y < 0).sum())
    targets = np.where(y > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    inputs = np.stack([decisions, np.ones(len(y))])

    def loss(parameters: Array) -> float:
        z = parameters @ inputs
        return float((np.logaddexp(0, z) - (1 - targets) * z).sum())

    parameters = np.array([0, np.log((negatives + 1) / (positives + 1))])
    for _ in range(100):
        p = _sigmoid(parameters @ inputs)
        if np.abs(gradient := inputs @ (targets - p)).max() < 1e-5:
            break
        hessian = (inputs * (p * (1 - p))) @ inputs.T + 1e-12 * np.eye(2)
        step = -np.linalg.lstsq(hessian, gradient)[0]
        before, slope, size = loss(parameters), gradient @ step, 1.0
        while size > 1e-10 and loss(parameters + size * step) >= before + 1e-4 * size * slope:
            size /= 2
        parameters = parameters + size * step
    return float(parameters[0]), float(parameters[1])


def _sigmoid(z: Array) -> Array:
    return np.exp(-np.logaddexp(0, z))


def laplace_scale(errors: Array) -> float:
    """Return the mean absolute error, leaving out errors over five standard deviations."""
    sizes = np.abs(errors)
    return float(sizes[sizes <= 5 * np.sqrt(2) * sizes.mean()].mean())


def probabilities(decisions: Array, prob_a: Array, prob_b: Array, classes: int) -> Array:
    pairwise = _sigmoid(decisions * prob_a + prob_b).clip(_LEAST, 1 - _LEAST)
    if classes == 2:
        return np.hstack([pairwise, 1 - pairwise])
    return _couple(np.ascontiguousarray(pairwise), classes)


@kernel
def _couple(pairwise: Array, classes: int) -> Array:
    """Minimise pᵀQp over the simplex, a coordinate at a time, to LIBSVM's tolerance."""
    out = np.full((len(pairwise), classes), 1 / classes)
    q, pulls = np.empty((classes, classes)), np.empty(classes)
    for row in range(len(out)):
        p, pair = out[row], 0
        q[:] = 0
        for i in range(classes):
            for j in range(i + 1, classes):
                wins, pair = pairwise[row, pair], pair + 1
                q[i, i] += (1 - wins) ** 2
                q[j, j] += wins**2
                q[i, j] = q[j, i] = -wins * (1 - wins)
        for _ in range(max(100, classes)):
            level = worst = 0.0
            for i in range(classes):
                pulls[i] = 0
                for j in range(classes):
                    pulls[i] += q[i, j] * p[j]
                level += p[i] * pulls[i]
            for i in range(classes):
                worst = max(worst, abs(pulls[i] - level))
            if worst < 0.005 / classes:
                break
            for i in range(classes):
                change = (level - pulls[i]) / q[i, i]
                p[i] += change
                level = (level + change * (change * q[i, i] + 2 * pulls[i])) / (1 + change) ** 2
                for j in range(classes):
                    pulls[j], p[j] = (
                        (pulls[j] + change * q[i, j]) / (1 + change),
                        p[j] / (1 + change),
                    )
    return out
