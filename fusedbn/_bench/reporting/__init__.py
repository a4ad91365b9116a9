"""The result document, and its tables and plots."""
