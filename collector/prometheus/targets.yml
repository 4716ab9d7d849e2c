# The ranks' metrics, and the Collector's own.
- targets: ["collector:8889", "collector:8888"]
