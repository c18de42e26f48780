"""`run`: a parent that starts a command, watches its job and writes the files.

Start with supervise.py. It loads none of the library's interface, to start fast and stay small.
"""
