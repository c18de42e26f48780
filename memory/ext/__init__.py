"""For other projects. Each module is loaded only on request."""
