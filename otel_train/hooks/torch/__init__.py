"""Hooks in torch itself."""
