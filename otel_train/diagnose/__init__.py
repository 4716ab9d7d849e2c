"""The table of steps, and the answers that it gives: live on rank 0, and in the report."""
