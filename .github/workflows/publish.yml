# A tag such as v0.1.0 publishes the wheels as a GitHub release, and the images to GitHub's registry.
# A manual run builds and tries them all, and publishes nothing.
name: Publish

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct

jobs:
  kernels:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the package's version
        if: github.event_name == 'push'
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: docker/build-kernels kernels
      - uses: actions/upload-artifact@v5
        with:
          name: kernels
          path: kernels

  wheels:
    needs: kernels
    # A wheel runs on systems that are at least as recent as the one that built it.
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v6
        with:
          name: kernels
          path: kernels
      - run: docker/build-wheel dist "--config-settings=cmake.define.PREBUILT_KERNELS=$PWD/kernels"
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl

  images:
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      # The xpu image cannot be tried without a card, so it waits for the other.
      max-parallel: 1
      matrix:
        target: [cpu, xpu]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v6
        with:
          name: kernels
          path: kernels
      - name: Make room for torch's xpu build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: >-
          docker build --file docker/Dockerfile --target "$TARGET" --build-context kernels=kernels
          --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          --tag "vllm-arc:$TARGET" .
      - name: Generate a token
        if: matrix.target == 'cpu'
        run: |
          docker run --detach --init --name server vllm-arc:cpu "$MODEL"
          trap 'docker logs server' EXIT
          timeout 20m bash -c 'until docker exec server healthcheck.py; do sleep 10; done'
      - name: Import torch's xpu build and vLLM
        if: matrix.target == 'xpu'
        run: >-
          docker run --rm --entrypoint python vllm-arc:xpu
          -c 'import torch, vllm; assert torch.xpu._is_compiled()'
      - name: Push
        if: github.event_name == 'push'
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          for tag in "${GITHUB_REF_NAME#v}-$TARGET" "$TARGET"; do
            docker tag "vllm-arc:$TARGET" "ghcr.io/${GITHUB_REPOSITORY,,}:$tag"
            docker push "ghcr.io/${GITHUB_REPOSITORY,,}:$tag"
          done

  release:
    if: github.event_name == 'push'
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v6
        with:
          pattern: wheel-*
          merge-multiple: true
          path: dist
      # PyPI takes no wheel that is tagged linux_x86_64.
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --generate-notes dist/*.whl tools/install-package
