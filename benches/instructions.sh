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
        "${CARGO_TARGET_DIR:-target}/release/examples/live_blocks" "$@") || return
    awk -v operations="$operations" '$1 == "totals:" { print $2 / operations }' "$profile"
}

# Takes a name, the least ratio allowed, and the range of sizes.
compare() {
    local few many
    few=$(per_operation 1000 "$3" "$4")
    many=$(per_operation 1000000 "$3" "$4")
    echo "$1: $few instructions per operation with 1,000 live blocks, $many with 1,000,000"
    awk -v few="$few" -v many="$many" -v least="$2" \
        'BEGIN { exit !(few > 0 && many >= least * few && many <= 1.2 * few) }'
}

compare "buckets" 0.8 256 8192
compare "ranges" 0.8 1048577 2097152
# Buckets grow with the live blocks, so here more of them serve more of the operations.
compare "both" 0 256 262144
