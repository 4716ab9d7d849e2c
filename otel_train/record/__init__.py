"""The training thread records spans with a span stack, the loop's inference and a GPU's clock."""
