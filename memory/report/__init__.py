"""Offline work on a trace: read/ opens it, analyse/ finds what matters, and sections.py and page/
show that. Only `Trace.report()` runs any of it in the user's program.
"""
