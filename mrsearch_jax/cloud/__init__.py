"""Slices and search machines on Google Cloud: what launch/tpu.sh and launch/search_machine.sh do.

Those run on the user's machine with nothing installed, so they keep to the standard library of Python 3.9, which macOS
has. Only `prepare` and `search_node` run on the hosts.
"""
