"""Finds out which rank this is, and talks to the other ranks through the job's store."""
