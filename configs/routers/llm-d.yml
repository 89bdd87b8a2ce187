# An entry for `plugins` in llm-d's EndpointPickerConfig. It applies to pods with the label
# llm-d.ai/engine-type: slotwise
type: core-metrics-extractor
parameters:
  engineConfigs:
    - name: slotwise
      queuedRequestsSpec: llamacpp:requests_deferred
      runningRequestsSpec: llamacpp:requests_processing
      kvUsageSpec: slotwise:kv_usage_ratio
