"""Activations that are too large for the budget, computed a tile at a time.

Under `mode.TilingMode`, a matrix product whose result would be too large returns a
`tensor.TiledTensor`. That has a shape and no memory. It stands for a matrix, with the last axis as
columns, and holds a `formula.Formula` that computes any tile of the matrix from ordinary tensors.
`catalogue` sends each function that meets such a tensor one of four ways:

- A view is another tiled tensor with the same formula.
- An element-wise function makes a longer formula (`elementwise`).
- A function whose result is small again, such as a narrowing product or a loss, runs the formula
  tile by tile, and runs it again in backward (`products`, `reductions`, `losses`, `evaluation`).
- Any other function gets the tensor whole, so a missing rule costs memory and is never wrong.

Tiles cut the columns as well as the rows. The columns are the outer loop, so each block of a weight
is read once in a pass, and each block of its gradient is finished before the next is begun.

Gradients go from the small result straight to the formula's ordinary tensors, and pass the tiled
ones by. A tiled tensor still has its own place in autograd's graph, which gets the whole gradient
if a hook, `retain_grad` or a custom function needs that.
"""
