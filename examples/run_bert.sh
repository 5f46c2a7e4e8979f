#!/usr/bin/env bash
set -e
python "$(dirname "$0")/train_bert.py" "$@"
