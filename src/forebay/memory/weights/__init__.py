"""Weights, gradients and optimizer state in a pool, under a training loop that is unchanged.

A parameter becomes a `tensor.Pooled`, which has a shape and no bytes. The bytes are in its
`storage`: one entry of the pool or, if it is large for the budget, several *blocks*. `dispatch`
sends each operator one of three ways:

- A view makes another `Pooled` on the same storage.
- An element-wise operator is queued (`deferred`), so that all of an optimizer's operators on a
  parameter run together, a block at a time, when the parameter is next needed.
- Any other operator gets its operands whole, and writes to copies of them (`whole`).

While everything fits, most operators take a shortcut past the last two (`resident`).

An operator that raises has changed no pooled tensor, and one that returns will take effect exactly
once. A `foreach` operator counts as one operator for each position in its lists.
To that end signals wait until an operator has ended, a queue keeps its place when a transfer
fails, and copies replace the old blocks only after all of them are in the pool.
"""
