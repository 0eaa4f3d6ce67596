site_name: Stampede
strict: true
use_directory_urls: false # so that the site also opens from a folder
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
hooks: [docs/hooks.py]
exclude_docs: "*.py\n__pycache__/"
theme: readthedocs
markdown_extensions: [{toc: {permalink: true}}]
nav:
  - Stampede: index.md
  - First steps: [tutorial.md, environments.md, running.md, migrating.md]
  - Watching and improving: [dashboards.md, traces.md, troubleshooting.md, experiments.md, faults.md]
  - Other kinds of task: [actions.md, sets.md, goals.md, limits.md, teams.md, games.md, atari.md]
  - Learning from logs: [tables.md, estimates.md, offline.md]
  - GPUs and clusters: [capture.md, gpu-environments.md, clusters.md, scaling.md, replay.md]
  - Using a policy: [export.md, serving.md, loop.md, external.md, sharing.md]
  - Reference: [configuration.md, api.md, algorithms.md, benchmarks.md, compatibility.md, CHANGELOG.md]
  - Development: [architecture.md, new-algorithm.md]
