# Linux runs every test. The other systems install the cross-compiled wheel, run the tests that need neither a POSIX
# system nor a compiler, and use the commands as a user would.
name: test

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
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: |
          sudo apt-get update --quiet
          sudo apt-get install --quiet --yes --no-install-recommends espeak-ng qemu-user libc6-arm64-cross
      - run: .ci/run

  wheels:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: python3 scripts/build_wheels.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl

  installed:
    needs: wheels
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, tag: manylinux_2_17_x86_64 }
          - { os: ubuntu-24.04-arm, tag: manylinux_2_17_aarch64 }
          - { os: windows-latest, tag: win_amd64 }
          - { os: macos-latest, tag: macosx_13_0_arm64 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: dist
      - name: Install the wheel in place of the source
        run: |
          rm -r seqdraft
          python -m pip install "$(echo dist/*-${{ matrix.tag }}.whl)[audio,documents,serve,torch]" \
            aiohttp hypothesis jsonschema openai peft pytest pytest-timeout pytest-xdist
      - name: Translate on the compiled kernels
        run: |
          seqdraft export google-t5/t5-small -o en-de --precision int8 --prefix "translate English to German: "
          seqdraft info en-de | grep "fused kernels"
          echo "The house is wonderful." | seqdraft generate en-de | grep "Das Haus ist wunderbar."
      - name: Test
        run: >-
          python -m pytest -n 2
          tests/bundle tests/documents tests/runtime tests/speech tests/test_extras.py tests/test_lines.py
          tests/test_released_formats.py
          tests/serving/test_app.py tests/serving/test_audio.py tests/serving/test_command.py
          tests/serving/test_models.py tests/serving/test_service.py
          --ignore tests/bundle/test_open_files.py --ignore tests/runtime/test_faults.py
          --ignore tests/runtime/test_processes.py --ignore tests/speech/test_measuring.py
