"""These hooks are in torch itself."""
