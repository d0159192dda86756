# A tag such as v0.1.0 publishes the wheels, the tarballs, the image and the chart.
# Started by hand, it builds and checks them all, and publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.read.outputs.version }}
      registry: ${{ steps.read.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        name: Check that the crate, the chart and the tag agree
        run: |
          version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
          grep -Fx "version: $version" deploy/helm/baton/Chart.yaml
          grep -Fx "appVersion: \"$version\"" deploy/helm/baton/Chart.yaml
          [[ $GITHUB_EVENT_NAME != push || $GITHUB_REF_NAME == "v$version" ]]
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  packages:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: Install the Rust that Cargo.toml names
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal
          rustup default "$rust"
      - run: deploy/package/build.sh dist
      - run: tests/install/packages.sh dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.runner }}
          path: dist

  image:
    needs: version
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    env:
      IMAGE: ${{ needs.version.outputs.registry }}/baton:${{ needs.version.outputs.version }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build -f deploy/Dockerfile -t "$IMAGE" .
      - run: docker run --rm "$IMAGE" --version
      - run: docker save -o "image-${{ matrix.arch }}.tar" "$IMAGE"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: image-${{ matrix.arch }}.tar

  chart:
    needs: version
    runs-on: ubuntu-24.04
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - name: Point the chart at the published image
        run: |
          sed -i "s|^  repository: baton$|  repository: $REGISTRY/baton|" deploy/helm/baton/values.yaml
          helm template deploy/helm/baton | grep -F "image: \"$REGISTRY/baton:"
      - run: helm lint --strict deploy/helm/baton
      - run: helm package deploy/helm/baton --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: chart
          path: dist

  publish:
    if: github.event_name == 'push'
    needs: [version, packages, image, chart]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      packages: write
      id-token: write # PyPI's trusted publishing
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Push the image and the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          image=$REGISTRY/baton:$VERSION
          for arch in amd64 arm64; do
            docker load -i "image-$arch.tar"
            docker push "$image-$arch"
          done
          docker buildx imagetools create -t "$image" "$image-amd64" "$image-arm64"
          helm push "baton-$VERSION.tgz" "oci://$REGISTRY/charts"
      - name: Make the GitHub release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          files=(*.whl *.tar.gz *.tgz)
          sha256sum "${files[@]}" >SHA256SUMS
          gh release create "v$VERSION" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes \
            "${files[@]}" SHA256SUMS
      - run: mkdir wheels && mv ./*.whl wheels
      # Last, because PyPI never takes a version twice.
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: wheels
