"""Every workload, by name. Each run starts on a fresh server that has had one short request."""

from benchmarks.workload import Workload
from benchmarks.workloads import caching, decoding, scheduling, speculation

WORKLOADS = {
    value.name: value
    for topic in (decoding, caching, scheduling, speculation)
    for value in vars(topic).values()
    if isinstance(value, Workload)
}
