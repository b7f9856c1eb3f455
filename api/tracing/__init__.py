"""From a plain PyTorch function to the fusion IR.

`capture` has Dynamo find the function's graph and its guards, `aten` turns that graph into ATen ops, `runner` parts
those into Python arithmetic and a fusion, and `convert` builds the fusion's IR, by `rules`, for each geometry. For a
call that needs a gradient, `gradients` stands in for `aten`, and gives a graph for each direction.
"""
