name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # One test builds with the first release.
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Make room for torch and the toolkits
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
