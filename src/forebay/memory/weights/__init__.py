"""Weights, gradients and an optimiser's state in a pool, under a loop that is unchanged.

A parameter becomes a `tensor.Pooled`, which has a shape and no bytes. Those are its `storage`: one
entry of the pool or, if it is large for the budget, several *blocks*. An operator locks its
operands while it runs. One that works element by element is put off (`deferred`), so that all of an
optimiser's operators on a parameter run together, a block at a time, when it is next needed.
"""
