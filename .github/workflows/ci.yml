name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # Debian 12 has libfabric 1.17. The tests make network namespaces, and the shm provider needs room.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --shm-size 8g
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Everything
            command: .ci/run
          - name: The oldest Rust
            command: scripts/with-oldest-rust scripts/test
          - name: AddressSanitizer, built on libfabric 1.17 and run on 2.6
            command: >-
              scripts/install tests && scripts/with-libfabric 2.6 --run-only scripts/test-asan
              --test=connections --test=efa --test=memory --test=messages
              --test=model --test=process --test=receiving --test=tasks
          - name: Built on libfabric 1.17, and run on 2.1 to 2.5
            command: >-
              for version in 2.1 2.2 2.3 2.4 2.5; do
              scripts/with-libfabric "$version" --run-only scripts/test --tests;
              scripts/with-libfabric "$version" --run-only scripts/test-efa; done
          - name: The API of the last release
            command: scripts/install && scripts/api --since-release
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE" && rustup component add clippy rustfmt
      - run: ${{ matrix.command }}
