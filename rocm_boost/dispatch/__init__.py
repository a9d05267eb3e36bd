"""What a host, a site, a call and a patch are, and the dispatcher that brings them together.

Nothing here imports torch or knows a particular host or kind of call.
"""
