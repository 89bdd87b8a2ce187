groups:
  - name: slotwise
    rules:
      - alert: SlotwiseDown
        expr: up{job="slotwise"} == 0
        for: 5m # /metrics answers 503 while the model loads
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          description: It has ended, is still loading, or wants an API key.

      - alert: SlotwiseWorkerRestarted
        expr: increase(slotwise:engine_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.instance }} died or hung, and was replaced."
          description: The server's log has the cause.

      - alert: SlotwiseRepliesFail
        # Against replies begun: among all requests, health checks would dilute the share.
        expr: >
          sum by (instance) (rate(slotwise:requests_total{outcome="error"}[5m]))
          / sum by (instance) (rate(slotwise:queue_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies on {{ $labels.instance }} fail."
          description: The log has each one under its request id.

      - alert: SlotwiseQueueIsLong
        expr: llamacpp:requests_deferred > slotwise:slots
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "For 10 minutes, {{ $labels.instance }} has had more requests waiting than slots."
          description: Raise --parallel, or add a replica.

      - alert: SlotwiseFirstTokenIsSlow
        expr: >
          histogram_quantile(0.9,
            sum by (instance, le) (rate(slotwise:time_to_first_token_seconds_bucket[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of replies on {{ $labels.instance }} take over a minute to begin."
          description: Look at the queue, then at the share of prompts that come from the cache.

      - alert: SlotwisePoolIsTooSmall
        expr: increase(slotwise:pauses_total[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Replies on {{ $labels.instance }} keep being preempted for lack of KV cache."
          description: Raise --ctx-size, or lower --parallel.
