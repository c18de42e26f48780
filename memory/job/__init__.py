"""A process and its descendants, counted and limited together. Start with membership.py."""
