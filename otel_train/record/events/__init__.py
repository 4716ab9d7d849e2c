"""The events of a thread's loop, with one part of `LoopMachine` for each kind."""
