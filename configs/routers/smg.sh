#!/bin/sh
# smg, sending each request to the replica that has seen the most of its prompt.
#
#     sh smg.sh --port 8000 --worker-urls http://one:8080 http://two:8080
#
# Further flags go to `smg launch`, and replace those below.
#
# It would listen on every interface, download a tokenizer and keep conversations. Short checks
# put a replica to use within seconds. A request leaves its replica once that is over the mean by
# the threshold: agents share a long system prompt, so a high one leaves replicas idle. Use about
# half of --parallel.
exec smg launch \
    --host 127.0.0.1 --prometheus-host 127.0.0.1 \
    --policy cache_aware \
    --balance-abs-threshold 2 \
    --health-check-interval-secs 5 \
    --worker-startup-check-interval 1 \
    --disable-tokenizer-autoload \
    --history-backend none \
    "$@"
