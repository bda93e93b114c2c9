#!/bin/sh
# Pegasus. The checkpoint's length settings carry over.
# Usage: scripts/export_pegasus.sh [MODEL] [BUNDLE]
set -eu
model=${1:-google/pegasus-xsum}
bundle=${2:-bundles/$(basename "$model")}

seqdraft export "$model" -o "$bundle"
echo "The town council voted on Monday to reopen the old harbour bridge, which has been closed for repairs since a storm two winters ago. Buses will cross it again from May." |
    seqdraft generate "$bundle"
