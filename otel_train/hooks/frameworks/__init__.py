"""Hooks in the frameworks that train with torch, one file for each."""
