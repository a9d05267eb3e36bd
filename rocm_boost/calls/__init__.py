"""The kinds of call, one file or folder each. They know no host.

A kind's spec needs no torch, so that `status` can read it. torch is imported when a site is
installed.
"""
