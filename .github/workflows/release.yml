# Builds a release's files, and keeps them as artifacts of the run. It publishes nothing.
name: Release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  build:
    strategy:
      matrix:
        # The Debian package needs the glibc that it was built with, so these are not the newest.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: Install the tools
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends dpkg-dev musl-tools python3-venv
      - name: Build the wheel, the Debian package and the static archive
        run: |
          mkdir -p target/dist
          for kind in wheel deb tarball; do
            file=$(packaging/build-$kind)
            cp "$file" target/dist
          done
      - name: Try the wheel
        run: |
          python3 -m venv target/tried
          target/tried/bin/pip -q install --no-index target/dist/*.whl
          target/tried/bin/consolidator fit -v true
      - uses: actions/upload-artifact@v4
        with:
          name: consolidator-${{ runner.arch }}
          path: target/dist
