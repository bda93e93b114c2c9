#!/bin/sh
# Marian (OPUS-MT). A model with several target languages also needs one named, as in --tgt-lang fra.
# Usage: scripts/export_marian.sh [MODEL] [BUNDLE]
set -eu
model=${1:-Helsinki-NLP/opus-mt-en-de}
bundle=${2:-bundles/$(basename "$model")}

seqdraft export "$model" -o "$bundle"
echo "The house is wonderful." |
    seqdraft generate "$bundle"
