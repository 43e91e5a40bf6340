"""`_smo`'s method as one Triton kernel. One program holds the whole working set, of any size."""

import triton
import triton.language as tl


@triton.jit
def solve(
    block,
    stride,
    gradients,
    betas,
    lows,
    highs,
    groups,
    settings,
    count,
    most_steps,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """`settings` has the tolerance, and gets the number of steps. Gradients are float64."""
    at = tl.arange(0, SIZE)
    inside = at < count
    g = tl.load(gradients + at, inside, 0.0)
    beta = tl.load(betas + at, inside, 0.0)
    low = tl.load(lows + at, inside, 0.0)
    high = tl.load(highs + at, inside, 0.0)
    group = tl.load(groups + at, inside, 0)
    diagonal = tl.load(block + at.to(tl.int64) * (stride + 1), inside, 0.0).to(tl.float64)
    tolerance = tl.load(settings)
    steps = 0
    going = most_steps > 0
    while going:
        rising = tl.where(beta < high, g, float("inf"))
        falling = tl.where(beta > low, g, -float("inf"))
        if GROUPS == 2:
            first = group == 0
            gap_0 = tl.max(tl.where(first, falling, -float("inf")))
            gap_0 -= tl.min(tl.where(first, rising, float("inf")))
            gap_1 = tl.max(tl.where(first, -float("inf"), falling))
            gap_1 -= tl.min(tl.where(first, float("inf"), rising))
            chosen = first == (gap_0 >= gap_1)
            rising = tl.where(chosen, rising, float("inf"))
            falling = tl.where(chosen, falling, -float("inf"))
        lowest, i = tl.min(rising, 0, return_indices=True)
        going = tl.max(falling) - lowest >= tolerance
        if going:
            row_i = tl.load(block + i.to(tl.int64) * stride + at, inside, 0.0).to(tl.float64)
            k_ii = tl.load(block + i.to(tl.int64) * (stride + 1)).to(tl.float64)
            slope = tl.maximum(falling - lowest, 0.0)
            newton = slope / tl.maximum(diagonal + k_ii - 2 * row_i, 1e-12)
            j = tl.argmax(slope * newton, 0)
            row_j = tl.load(block + j.to(tl.int64) * stride + at, inside, 0.0).to(tl.float64)
            room = tl.where(at == i, high - beta, beta - low)
            limits = tl.where(at == j, tl.minimum(room, newton), room)
            step = tl.min(tl.where((at == i) | (at == j), limits, float("inf")))
            beta = tl.where(
                at == i, tl.where(step == room, high, tl.minimum(beta + step, high)), beta
            )
            beta = tl.where(
                at == j, tl.where(step == room, low, tl.maximum(beta - step, low)), beta
            )
            g += step * (row_i - row_j)
            steps += 1
            going = steps < most_steps
    tl.store(betas + at, beta, inside)
    tl.store(settings + 1, steps)
