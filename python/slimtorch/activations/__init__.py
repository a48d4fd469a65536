"""Activation compression: what to save for backward, and how."""
