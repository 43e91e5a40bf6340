"""Multiply two matrices that, with their product, are six times the memory budget."""

import itertools

import torch

import forebay as fb

BLOCKS, SIDE = 6, 256


def block(matrix, row, column):
    seed = (matrix * BLOCKS + row) * BLOCKS + column
    return torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(seed))


if __name__ == "__main__":
    places = list(itertools.product(range(BLOCKS), repeat=2))
    with fb.Pool(memory=3 * len(places) * 4 * SIDE**2 // 6) as pool:
        a, b = ({place: pool.put(block(matrix, *place)) for place in places} for matrix in (0, 1))
        c = {place: pool.put(torch.zeros(SIDE, SIDE)) for place in places}
        products = [(a[i, k], b[k, j], c[i, j]) for i, j in places for k in range(BLOCKS)]
        pool.plan(itertools.chain(*products))
        for left, right, total in products:
            with left.read() as x, right.read() as y, total.write() as z:
                z.addmm_(x, y)

        expected = sum(block(0, 1, k) @ block(1, k, 2) for k in range(BLOCKS))
        with c[1, 2].read() as z:
            print(f"largest error in a block: {(z - expected).abs().max():.6f}")
        print(pool.stats)
