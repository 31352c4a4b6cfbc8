# Builds each cell of [tool.kernsmith.matrix]. docs/matrix.md in kernsmith says how to set it up.
name: Build matrix

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  # What pip installs kernsmith from, such as git+URL@TAG. kernsmith's own repository takes itself.
  KERNSMITH_SOURCE: ${{ vars.KERNSMITH_SOURCE || (endsWith(github.repository, '/kernsmith') && '.') || '' }}

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.cells.outputs.matrix }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install "${KERNSMITH_SOURCE:?Set this variable of the repository}"
      - id: cells
        run: |
          matrix=$(kernsmith matrix)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  build:
    name: ${{ matrix.name }}
    needs: plan
    runs-on: ${{ matrix.runner || 'ubuntu-24.04' }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v7
        with:
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          # The last one runs kernsmith.
          python-version: |
            ${{ matrix.python }}
            3.12
      - run: command -v ccache || { sudo apt-get update && sudo apt-get install --yes ccache; }
      - run: pip install "$KERNSMITH_SOURCE" obstore
      - uses: actions/cache@v6
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/kernsmith/store
            ~/.cache/kernsmith/toolkits
          key: kernsmith-${{ matrix.name }}@${{ github.sha }}
          restore-keys: kernsmith-${{ matrix.name }}@
      - name: Build the cell
        run: |
          # GitHub sets a variable that the repository lacks to nothing, which is not the same as unset.
          for name in AWS_ENDPOINT_URL AWS_REGION AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY; do
            [ -n "${!name}" ] || unset "$name"
          done
          nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
          # These are for a store in a bucket, and may all be left out.
          KERNSMITH_STORE: ${{ secrets.KERNSMITH_STORE || vars.KERNSMITH_STORE }}
          AWS_ENDPOINT_URL: ${{ vars.AWS_ENDPOINT_URL }}
          AWS_REGION: ${{ vars.AWS_REGION }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: cell-${{ matrix.name }}
          path: ${{ matrix.output }} # The wheel or the libraries, and report.json.

  index:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install "$KERNSMITH_SOURCE"
      - uses: actions/download-artifact@v8
        with:
          pattern: cell-*
          path: cells
      - name: Make an index, if there are wheels
        run: |
          if [ -n "$(find cells -name '*.whl')" ]; then
            kernsmith index cells --output-dir kernsmith-index
          fi
      - uses: actions/upload-artifact@v7
        with:
          name: index
          path: kernsmith-index
          include-hidden-files: true
          if-no-files-found: ignore
