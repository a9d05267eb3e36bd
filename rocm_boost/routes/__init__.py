"""The ways into the hosts. A route intercepts calls, describes them, and runs the router's plan.

`seams` and `facts` need no torch, so that `status` can read them. The rest is imported only when
its host is.
"""
