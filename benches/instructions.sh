#!/usr/bin/env bash
# Checks that an operation takes the same number of instructions, within 20%, with 1,000,000 live
# blocks as with 1,000. Needs valgrind.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --release -p streampool-bench --example live_blocks
profile=$(mktemp)
trap 'rm -f "$profile"' EXIT

per_operation() {
    local operations
    operations=$(valgrind -q --tool=callgrind --toggle-collect='live_blocks::counted*' \
        --callgrind-out-file="$profile" \
        "${CARGO_TARGET_DIR:-target}/release/examples/live_blocks" "$1") || return
    awk -v operations="$operations" '$1 == "totals:" { print $2 / operations }' "$profile"
}

few=$(per_operation 1000)
many=$(per_operation 1000000)
echo "instructions per operation: $few with 1,000 live blocks, $many with 1,000,000"
awk -v few="$few" -v many="$many" \
    'BEGIN { exit !(few > 0 && many >= 0.8 * few && many <= 1.2 * few) }'
