site_name: retape
site_description: Control of PyTorch's autograd tape
theme: readthedocs
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            docstring_options:
              warn_missing_types: false
nav:
  - Overview: index.md
  - Saved tensors:
      - Memory limits: budget.md
      - Moving from checkpointing: from-checkpointing.md
      - Names, hooks and rules: naming.md
      - The profile command: profile.md
      - Long contexts: long-context.md
      - Offloading: offloading.md
      - Compression: compression.md
      - Trainers: trainers.md
      - Distributed training: distributed.md
      - Accelerators: devices.md
  - Streams:
      - Cutting and windows: cutting.md
  - Custom gradients:
      - Functions and modules: custom-gradients.md
      - Solver layers: implicit.md
      - Migrating: migrating-functions.md
  - Curvature:
      - Layer capture: capture.md
      - K-FAC: kfac.md
      - Stochastic reconfiguration: sr.md
  - Reference:
      - Saved tensors: api/saved.md
      - Transformers: api/transformers.md
      - Cutting: api/graph.md
      - Custom gradients: api/custom.md
      - Layers: api/layers.md
      - Optimizer: api/optim.md
      - Operators: operators.md
  - Architecture: architecture.md
  - Limits: limits.md
  - Benchmarks: benchmarks.md
