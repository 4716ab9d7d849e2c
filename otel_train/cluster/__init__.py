"""Who this rank is, and how it talks to the others."""
