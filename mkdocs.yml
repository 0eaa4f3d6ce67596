site_name: Stampede
strict: true
use_directory_urls: false # so that the site also opens from a folder
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
hooks: [docs/hooks.py]
exclude_docs: "*.py\n__pycache__/"
theme: readthedocs
markdown_extensions: [{toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Stampede: index.md
  - tutorial.md
  - Training:
      [environments.md, running.md, dashboards.md, traces.md, troubleshooting.md, experiments.md, export.md, faults.md, clusters.md, scaling.md, replay.md]
  - Over HTTP: [serving.md, loop.md, external.md]
  - Learning from logs: [tables.md, estimates.md, offline.md]
  - Other tasks: [capture.md, gpu-environments.md, actions.md, sets.md, goals.md, limits.md, teams.md, games.md, atari.md, migrating.md]
  - Reference: [configuration.md, api.md, algorithms.md, benchmarks.md, compatibility.md, CHANGELOG.md]
  - Development: [architecture.md, new-algorithm.md]
