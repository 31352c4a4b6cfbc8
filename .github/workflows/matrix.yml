name: Build matrix

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.cells.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
      - id: cells
        run: |
          matrix=$(scripts/run kernsmith matrix)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  build:
    name: ${{ matrix.name }}
    needs: plan
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    env:
      CCACHE_DIR: ${{ github.workspace }}/.ccache
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python || '3.12' }}
      - run: sudo apt-get update && sudo apt-get install --yes ccache
      - uses: actions/cache@v4
        with:
          path: |
            .ccache
            ~/.cache/kernsmith/toolkits
          key: kernsmith-${{ matrix.name }}-${{ github.sha }}
          restore-keys: kernsmith-${{ matrix.name }}-
      - run: scripts/run nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.name }}
          path: ${{ matrix.output }} # The wheel or the libraries, and report.json.

  index:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
      - run: scripts/run kernsmith index dist --output-dir site
      - uses: actions/upload-artifact@v4
        with:
          name: index
          path: site
          include-hidden-files: true
