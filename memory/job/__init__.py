"""A process and its descendants, counted and limited together.

supervisor/ is what `run` does. The rest is a member's side: start with membership.py.
"""
