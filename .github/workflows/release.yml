# Builds what users download. It uploads to no registry: a tag gives a draft release to look over.
name: Release

on:
  push:
    tags: ['v*']
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, platform: linux-x86_64 }
          - { runner: ubuntu-24.04-arm, platform: linux-aarch64 }
          - { runner: macos-15-intel, platform: macos-x86_64 }
          - { runner: macos-15, platform: macos-aarch64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v5
      - uses: dtolnay/rust-toolchain@1.95.0
      - uses: actions/setup-python@v6
        with:
          python-version: '3.11'
      - name: Build the binary for macOS
        if: runner.os == 'macOS'
        run: cargo build --locked --release --bin verdis
      # In an old system, since a binary needs the glibc that it was built with, or a later one.
      - name: Build the binary for Linux
        if: runner.os == 'Linux'
        run: |
          docker run --rm --user "$(id -u):$(id -g)" --workdir /src --volume "$PWD:/src" \
            --volume "$(rustc --print sysroot):/rust:ro" --env RUSTC=/rust/bin/rustc \
            --env CARGO_HOME=/tmp/cargo --env CARGO_PROFILE_RELEASE_STRIP=true \
            "quay.io/pypa/manylinux_2_28_$(uname -m)" /rust/bin/cargo build --locked --release --bin verdis
      - name: Pack the binary
        run: |
          target/release/verdis --version
          mkdir dist
          tar -czf "dist/verdis-$PLATFORM.tar.gz" LICENSE-APACHE LICENSE-MIT -C target/release verdis
      - name: Build and try the image
        if: runner.os == 'Linux'
        run: |
          mkdir target/image
          cp target/release/verdis LICENSE-APACHE LICENSE-MIT target/image
          image=verdis:$(target/release/verdis --version | cut -d ' ' -f 2)
          docker build --file .github/Dockerfile --tag "$image" target/image
          proxy=$(docker run --detach --read-only --publish 127.0.0.1:9121:9121 "$image" \
            proxy --socket /no-server --metrics 0.0.0.0:9121)
          curl --fail --retry 20 --retry-delay 1 --retry-all-errors http://127.0.0.1:9121/healthz
          docker stop "$proxy"
          test "$(docker wait "$proxy")" = 0
          docker save "$image" | gzip >"dist/verdis-image-$PLATFORM.tar.gz"
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          args: --locked --release --out dist
          manylinux: '2_28'
          rust-toolchain: 1.95.0
      - name: Install the wheel
        run: |
          python -m pip install dist/*.whl
          python -I -m verdis --version
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.platform }}
          path: dist

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
          rust-toolchain: 1.95.0
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: [build, sdist]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          path: dist
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag dist/*
