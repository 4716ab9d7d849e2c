name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache: false
      - uses: actions/cache@v4
        with:
          path: ~/.cache/otel-train
          key: stack-${{ runner.os }}-${{ hashFiles('collector/native/programs.py', 'collector/native/builder.yaml') }}
      - run: bash .ci/run
        env:
          UV_TORCH_BACKEND: cpu
