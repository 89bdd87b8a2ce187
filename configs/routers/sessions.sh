#!/bin/sh
# vllm-router, sending all requests with one x-session-id header to one replica.
#
#     sh sessions.sh --port 8000 --worker-urls http://one:8080 http://two:8080
#
# Further flags go to `vllm-router`, and replace those below.
#
# It would listen on every interface. Short checks put a replica to use within seconds. Retries
# hash to the same replica, so a dead one must be given up before the 5 retries are.
# Never add --api-key: the router would lend that key to callers who have none.
exec vllm-router \
    --host 127.0.0.1 --prometheus-host 127.0.0.1 \
    --policy consistent_hash \
    --cb-failure-threshold 3 \
    --health-check-interval-secs 5 \
    --worker-startup-check-interval 1 \
    "$@"
