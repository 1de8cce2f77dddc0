name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
      - name: Make room for two sets of CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Keep Transformer Engine's extension, which is slow to build
        uses: actions/cache@v4
        with:
          path: ~/.cache/jaxprec/te-*
          key: te-${{ hashFiles('scripts/install_te.sh', 'pyproject.toml') }}
      - run: .ci/run
