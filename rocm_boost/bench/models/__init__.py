"""`bench --models`: whole models with random weights, stock against the default install.

The command's own process never imports torch. Each model runs in two others, a stock and a boosted
one, so that a crash or a hang is only a finding. `comparison` gives them their turns, `worker`
carries the messages, and `program` is what they run.
"""
