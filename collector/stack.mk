.PHONY: stack-native test-stack dashboards check-dashboards

stack-native: $(READY)
	$(BIN)/python -m collector.native $(ARGS)

# The programs are built first, outside any test's time limit. STACK=compose tests the containers.
test-stack: $(READY)
	$(BIN)/python -m tests.stack.prepare
	$(BIN)/pytest -m stack tests/stack $(ARGS)

dashboards: $(READY)
	$(BIN)/python -m dashboards

check-dashboards: $(READY)
	$(BIN)/python -m dashboards --check
