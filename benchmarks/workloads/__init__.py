"""Every workload, by name. Each run starts on a fresh server that has had one short request."""

from benchmarks.workload import Workload
from benchmarks.workloads import caching, decoding, images, recorded, scheduling, speculation


def by_name(options: recorded.Options) -> dict[str, Workload]:
    topics = (decoding, caching, scheduling, speculation, images)
    declared = [value for topic in topics for value in vars(topic).values()]
    workloads = [*recorded.workloads(options), *declared]
    return {each.name: each for each in workloads if isinstance(each, Workload)}


WORKLOADS = by_name(recorded.Options())
