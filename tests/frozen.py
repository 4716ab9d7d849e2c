"""The last import of the server that forks the ranks. It spares each of them the collection, and
with it the copying, of all that the server has imported."""

import gc

gc.freeze()
