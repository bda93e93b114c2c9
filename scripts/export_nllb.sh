#!/bin/sh
# NLLB. It has M2M-100's architecture, and its language codes name the script too.
# Usage: scripts/export_nllb.sh [MODEL] [BUNDLE]
set -eu
model=${1:-facebook/nllb-200-distilled-600M}
bundle=${2:-bundles/$(basename "$model")}

seqdraft export "$model" -o "$bundle"
echo "The house is wonderful." |
    seqdraft generate "$bundle" --src-lang eng_Latn --tgt-lang deu_Latn
