"""Patches of torch that find the phases of an untouched loop."""
