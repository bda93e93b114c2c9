#!/bin/sh
# BART. Its table of positions bounds both capacities. The checkpoint's length and n-gram settings carry over.
# Usage: scripts/export_bart.sh [MODEL] [BUNDLE]
set -eu
model=${1:-facebook/bart-large-cnn}
bundle=${2:-bundles/$(basename "$model")}

seqdraft export "$model" -o "$bundle" --max-source 1024 --max-output 256
echo "The town council voted on Monday to reopen the old harbour bridge, which has been closed for repairs since a storm two winters ago. Buses will cross it again from May." |
    seqdraft generate "$bundle" --min-length 10
