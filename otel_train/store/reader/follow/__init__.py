"""Keeps the report's input up to date while the journals grow, in bounded time and memory."""
