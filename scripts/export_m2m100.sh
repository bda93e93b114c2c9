#!/bin/sh
# M2M-100. One bundle serves every pair of languages.
# Usage: scripts/export_m2m100.sh [MODEL] [BUNDLE]
set -eu
model=${1:-facebook/m2m100_418M}
bundle=${2:-bundles/$(basename "$model")}

seqdraft export "$model" -o "$bundle"
echo "The house is wonderful." |
    seqdraft generate "$bundle" --src-lang en --tgt-lang de
