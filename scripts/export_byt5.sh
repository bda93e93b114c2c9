#!/bin/sh
# ByT5. Its tokens are bytes, so it needs more room. Give a fine-tuned model: the default has learnt no task.
# Usage: scripts/export_byt5.sh [MODEL] [BUNDLE]
set -eu
model=${1:-google/byt5-small}
bundle=${2:-bundles/$(basename "$model")}

seqdraft export "$model" -o "$bundle" --max-source 2048 --max-output 1024
echo "The house is wonderful." |
    seqdraft generate "$bundle" --max-new-tokens 64
