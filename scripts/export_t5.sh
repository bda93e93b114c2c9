#!/bin/sh
# T5, T5 v1.1, Flan-T5 and mT5. Their positions are relative, so the capacities are yours to choose.
# Usage: scripts/export_t5.sh [MODEL] [BUNDLE]
set -eu
model=${1:-google-t5/t5-small}
bundle=${2:-bundles/$(basename "$model")}

seqdraft export "$model" -o "$bundle" --max-source 512 --max-output 512
echo "The house is wonderful." |
    seqdraft generate "$bundle" --prefix "translate English to German: "
