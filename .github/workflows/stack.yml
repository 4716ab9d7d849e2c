name: stack

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The Collector's variants, the alert rules and `make stack-native` need the plain programs.
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache: false
      - uses: actions/cache@v4
        with:
          path: ~/.cache/otel-train
          key: stack-${{ runner.os }}-${{ hashFiles('collector/native/programs.py', 'collector/native/builder.yaml') }}
      - run: make check-dashboards test-stack
        env:
          STACK: compose
          UV_TORCH_BACKEND: cpu
