#!/bin/sh
# Creates the namespace if it is missing, and waits until it can be used. Safe to repeat.
set -eu

for _ in $(seq 60); do
    # Unlike `namespace describe`, this goes through the cache that workers will meet.
    if temporal workflow count --namespace "$NAMESPACE" >/dev/null 2>&1; then
        exit 0
    fi
    temporal operator namespace create --namespace "$NAMESPACE" --retention 168h || true
    sleep 2
done
echo "Temporal at $TEMPORAL_ADDRESS did not accept the namespace $NAMESPACE." >&2
exit 1
