"""The stored forms of a run, and the reader of all of them."""
