name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    # Debian, whose kernel the RDMA tests boot. Privileged, for the tests that make namespaces.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size=1g
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests/tools/test_compatibility.py takes files from an earlier release
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
