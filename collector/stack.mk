.PHONY: stack-programs stack-native test-stack dashboards check-dashboards

stack-native: $(READY)
	$(BIN)/python -m collector.native $(ARGS)

# The programs are built first, outside any test's time limit. STACK=compose tests the containers.
stack-programs: $(READY)
	nice -n 19 $(BIN)/python -m tests.stack.prepare

test-stack: stack-programs
	$(BIN)/pytest -m stack tests/stack $(ARGS)

dashboards: $(READY)
	$(BIN)/python -m dashboards

check-dashboards: $(READY)
	$(BIN)/python -m dashboards --check
