"""Pure functions that turn timings into answers: stragglers, hangs and goodput."""
