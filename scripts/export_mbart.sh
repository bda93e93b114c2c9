#!/bin/sh
# mBART and mBART-50. One bundle serves every pair of languages.
# Usage: scripts/export_mbart.sh [MODEL] [BUNDLE]
set -eu
model=${1:-facebook/mbart-large-50-many-to-many-mmt}
bundle=${2:-bundles/$(basename "$model")}

seqdraft export "$model" -o "$bundle"
echo "The house is wonderful." |
    seqdraft generate "$bundle" --src-lang en_XX --tgt-lang de_DE
