"""torch's `scaled_dot_product_attention`.

A call comes in through `views`, at a host's site, or through `torch_kernel`, at torch's own. It
goes on through `eager` or `compiled` to the dispatcher, and the stock call leaves through `stock`.
"""
