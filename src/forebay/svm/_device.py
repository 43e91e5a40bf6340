"""The GPU version of `_workspace`.

The points lie in tiles in a pool, which streams those that do not fit. A round sends its working
set's rows to the device, and waits for the device once, at its end: one copy brings back its totals
and the row numbers of the next working set. So no shape within a round may depend on a value, and
the gradient is updated from every member's row, whether or not the member has moved.
"""

import contextlib
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forebay._system.arrays import Array
from forebay._system.sizes import MIB
from forebay.errors import UsageError
from forebay.memory.budget import Budget, Reservation, unreserved
from forebay.memory.pool import Pool
from forebay.svm import _matrix
from forebay.svm._matrix import Csr
from forebay.svm._planning import FitPlan
from forebay.svm._points import POLY, RBF, SIGMOID, PointSet
from forebay.svm._problems import Problem
from forebay.svm._transfers import Transfers
from forebay.svm._workspace import Status, Work

_BYTES_A_VARIABLE = 200
_MOST_TILE_BYTES = 512 * MIB
_precision_lock = threading.Lock()


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Turn TF32 off. The setting is the process's, so it is put back as the caller had it."""
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, the older setting cannot be read once a program has used the newer one.
    if not hasattr(matmul, "fp32_precision"):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)
        return
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = "none"  # This inherits torch's general setting.
        if matmul.fp32_precision != before:
            matmul.fp32_precision = before


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in full precision. A caller's autocast or TF32 would keep 10 bits or fewer."""
    with _precision_lock, _without_tf32(), torch.autocast(left.device.type, enabled=False):
        return left @ right


@contextlib.contextmanager
def _needing_a_compiler() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "C compiler" not in str(error):
            raise
        raise UsageError(
            "Fitting on a GPU needs a C compiler, with which Triton builds its launcher, and "
            'there is none.\nInstall gcc or clang, or name one in CC, or use device="cpu".'
        ) from None


class DeviceWorkspace:
    """One problem's state on a GPU, with the methods of `Workspace`."""

    def __init__(
        self,
        problem: Problem,
        f: Array,
        points: PointSet,
        rows: Array,
        plan: FitPlan,
        budget: Budget,
    ) -> None:
        try:
            from forebay.svm import _triton
        except ImportError:
            raise UsageError(
                "Fitting on a GPU needs Triton, which comes with torch's CUDA builds."
            ) from None
        self._solve, self._full, self._all_f = _triton.solve, problem, f
        self._points, self._rows, self._plan = points, rows, plan
        self._device = torch.device(budget.device)
        self._transfers = Transfers(self._device)
        self._up, self._down = self._transfers.up, self._transfers.down
        itemsize, space = np.dtype(plan.dtype).itemsize, points.space
        self._is_gram, self._is_sparse = space.method == "precomputed", space.method == "index"
        per_point = len(rows) * itemsize if self._is_gram else space.layout_bytes(itemsize)
        tile_row = per_point + plan.size * itemsize
        per_member = 3 * plan.size * itemsize + per_point
        fixed = len(problem.beta) * _BYTES_A_VARIABLE + plan.size * per_member
        scratch = min(max((unreserved(budget) - fixed) // 4, 64 * tile_row), _MOST_TILE_BYTES)
        self._reservation = Reservation(budget, "this SVM", "use a smaller working_set_size")
        self._pool = Pool(budget)
        self._reservation.grow({"its state": int(fixed), "a tile of the kernel": int(2 * scratch)})
        self._tile = max(int(scratch // tile_row), 1)
        self._dense_rows = max(int(scratch // (space.width * itemsize)), 1)

        self._owners, self._targets = self._up(problem.points), self._up(problem.targets)
        self._low, self._high = self._up(problem.low), self._up(problem.high)
        self._groups, self._beta = self._up(problem.groups), self._up(problem.beta)
        self._f = torch.zeros(len(rows), dtype=torch.float64, device=self._device)
        self._tiles = []
        for tile in _matrix.tiles(len(rows), self._tile):
            matrix, offsets = self._matrix(tile)
            self._tiles.append((slice(tile[0], tile[-1] + 1), self._pool.put(matrix), offsets))
        self._block = offsets.new_zeros((plan.size, plan.size))
        self._members = torch.zeros(0, dtype=torch.int64, device=self._device)
        self._slots_by_age = np.empty(0, np.int64)
        weights = np.bincount(problem.points, problem.beta, len(rows))
        for part in _matrix.tiles(len(used := np.flatnonzero(weights)), plan.size):
            self._update(used[part], self._up(weights[used[part]]))
        f[:] = self._survey(self._f)

    def _matrix(self, chosen: Array, *, dense: bool = False) -> tuple[Tensor, Tensor]:
        """Upload the chosen points, and return their matrix and their offsets."""
        dtype, width = self._plan.dtype, self._points.space.width
        indptr, indices, values, offsets = self._points.take(self._rows[chosen], dtype)
        if self._is_gram:
            gram = np.asarray(_matrix.take(self._points.matrix, values))
            values = gram[:, self._rows].astype(dtype)
        elif indptr is not None and not self._is_sparse:
            values = Csr(indptr, indices, values, width).dense().astype(dtype)
        elif indptr is not None:
            parts = self._up(indptr.astype(np.int32)), self._up(indices), self._up(values)
            with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta.
                matrix = torch.sparse_csr_tensor(
                    *parts, (len(chosen), width), check_invariants=False
                )
            return matrix.to_dense() if dense else matrix, self._up(offsets)
        return self._up(values), self._up(offsets)

    def _kernel(self, matrix: Tensor, row_offsets: Tensor, columns: Any) -> Tensor:
        """The kernel between a matrix's points and those of `_columns`."""
        chosen, others, offsets = columns
        if self._is_gram:
            return matrix[:, chosen]
        kernel = self._points.space.kernel
        u = _product(matrix, others.T).mul_(kernel.scale).add_(row_offsets[:, None]).add_(offsets)
        if kernel.kind == RBF:
            return u.clamp_(max=0).exp2_()
        if kernel.kind == SIGMOID:
            return u.mul_(math.log(2) / 2).tanh_()
        return u.pow_(kernel.degree) if kernel.kind == POLY else u

    def _columns(self, chosen: Array, resident: Any = None) -> Any:
        """Yield the chosen points in dense parts. `resident` is their GPU copy, if any."""
        if self._is_gram:
            yield slice(None), (self._up(chosen), None, None)
        elif resident and not self._is_sparse:
            yield slice(None), (None, *resident)
        else:
            for start in range(0, len(chosen), self._dense_rows):
                part = slice(start, start + self._dense_rows)
                yield part, (None, *self._matrix(chosen[part], dense=True))

    def _update(self, chosen: Array, changes: Tensor, resident: Any = None) -> None:
        for part, columns in self._columns(chosen, resident):
            self._tiles.reverse()  # What the last sweep left on the device is used first.
            self._pool.plan(handle for _, handle, _ in self._tiles)
            for span, handle, offsets in self._tiles:
                with handle.read() as matrix:
                    rows = self._kernel(matrix, offsets, columns)
                self._f[span] += _product(rows, changes[part].to(offsets.dtype))
                del rows

    def measure(self) -> Status:
        return self._status

    def _survey(self, wanted: Tensor) -> Array:
        """Measure the gap and choose the next working set. `wanted` comes back in the same copy."""
        gradient, beta = self._f[self._owners] - self._targets, self._beta
        rising = (-gradient).masked_fill(beta >= self._high, -math.inf)
        falling = gradient.masked_fill(beta <= self._low, -math.inf)
        scores, totals = [], []
        for group in range(self._full.group_count):
            up, down = (
                side.masked_fill(self._groups != group, -math.inf) for side in (rising, falling)
            )
            rise, fall = up.max(), down.max()
            middle = ((fall - rise) / 2).nan_to_num(0, 0, 0)
            slack = (self._high - beta) @ (up + middle).relu()
            slack = slack + (beta - self._low) @ (down - middle).relu()
            scores.append(torch.stack([up, down]))
            totals.append(torch.stack([rise + fall, middle, slack * (rise + fall > 0)]))
        by_group = torch.stack(totals, 1)
        worst_first = by_group[0].argsort(descending=True, stable=True)
        self._slots = self._renew_members(torch.stack(scores)[worst_first].flatten(0, 1))
        figures, chosen, result = self._down(by_group, self._owners[self._members], wanted)
        gaps, middles, slacks = figures.reshape(3, -1)
        self._status = Status(max(float(gaps.max()), 0.0), float(slacks.sum()), middles)
        self._chosen = chosen.astype(np.int64)
        return result

    def _renew_members(self, scores: Tensor) -> Array:
        """Replace the older half of the working set, and return the slots that changed.

        `scores` has a row for rising and one for falling in each group.
        """
        size, count, have = self._plan.size, len(self._beta), len(self._members)
        if count <= size:
            self._members = torch.arange(count, device=self._device)
            return np.arange(have, count)
        keep = min(size // 2, size - 2, have)
        old, kept = np.split(self._slots_by_age, [have - keep])
        scores.clamp_(min=-1e300)
        scores.index_fill_(1, self._members[self._up(kept)], -math.inf)
        # Interleave the lists, best first, and drop repeated variables.
        ranked = scores.topk(size - keep).indices.T.reshape(-1)
        ranks = torch.arange(len(ranked), device=self._device)
        firsts = ranks.new_full((count,), len(ranked)).scatter_reduce_(0, ranked, ranks, "amin")
        new = ranked[(firsts[ranked] != ranks).byte().argsort(stable=True)[: size - keep]]
        slots = np.concatenate([old, np.arange(have, size)])
        members = torch.cat([self._members, self._members.new_zeros(size - have)])
        self._members = members.index_copy_(0, self._up(slots), new)
        self._slots_by_age = np.concatenate([kept, slots])
        return slots

    def round(self, tolerance: float, most_steps: int) -> Work:
        members, chosen, slots, count = self._members, self._chosen, self._slots, len(self._chosen)
        now, seconds = self._transfers.now, self._transfers.seconds
        started = now()
        matrix, offsets = self._matrix(chosen)
        if len(slots):
            new = self._up(slots)
            resident = None if self._is_sparse else (matrix[new], offsets[new])
            for part, columns in self._columns(chosen[slots], resident):
                values = self._kernel(matrix, offsets, columns)
                self._block[:count, new[part]], self._block[new[part], :count] = values, values.T
        filled = now()

        target = tolerance if count == len(self._beta) else max(tolerance, self._status.gap / 10)
        points, targets = self._owners[members], self._targets[members]
        before = self._f[points]
        changes, steps = self._optimise(before - targets, target, most_steps)
        solved = now()
        self._update(chosen, changes, (matrix, offsets))
        updated = now()
        totals = steps, changes @ targets, changes @ (before + self._f[points]) / 2
        taken, linear, quadratic = self._survey(torch.stack(totals)).tolist()
        counts = count, len(slots) + count, count - len(slots)
        spent = seconds(started, filled) + seconds(solved, updated)
        return Work(int(taken), quadratic - linear, linear, *counts, spent, *self._transferred())

    def _optimise(self, gradients: Tensor, target: float, most_steps: int) -> tuple[Tensor, Tensor]:
        """Solve the working set. Return the changes in its β, and the number of steps."""
        members, count = self._members, len(self._members)
        beta, settings = self._beta[members], self._up(np.array([target, 0]))
        state = gradients, beta, self._low[members], self._high[members], self._groups[members]
        size = 1 << max(count - 1, 1).bit_length()
        device = self._device if self._device.type == "cuda" else -1
        with torch.cuda.device(device), _needing_a_compiler():
            self._solve[(1,)](
                self._block,
                self._plan.size,
                *state,
                settings,
                count,
                most_steps,
                SIZE=size,
                GROUPS=self._full.group_count,
                num_warps=min(max(size // 128, 1), 32),
            )
        changes = beta - self._beta[members]
        self._beta[members] = beta
        return changes, settings[1]

    def _transferred(self) -> tuple[int, int]:
        """Return the bytes sent and received since the last call, including the pool's."""
        stats, own, tiers = self._pool.stats.to_dict(), self._transfers, ("host", "disk")
        totals = (
            own.sent + sum(stats[f"{tier}_to_device"]["bytes"] for tier in tiers),
            own.received + sum(stats[f"device_to_{tier}"]["bytes"] for tier in tiers),
        )
        own.sent, own.received = own.sent - totals[0], own.received - totals[1]
        return totals

    def restore(self) -> bool:
        """Return False, since this workspace never shrinks."""
        return False

    def store(self) -> None:
        self._full.beta[:], self._all_f[:] = self._down(self._beta, self._f)

    def close(self) -> None:
        self._pool.close()
        self._reservation.release()
