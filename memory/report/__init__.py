"""Offline work on a trace: read/ opens it, analyse/ finds what matters, and sections.py and page/
show that. Nothing here runs in the user's program.
"""
