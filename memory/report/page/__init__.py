"""The HTML page. Start with document.py."""
