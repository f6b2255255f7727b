site_name: estimator
site_description: A training framework in which running the same command again is always safe
use_directory_urls: false  # So that site/index.html opens from the disk too.

nav:
  - Start:
      - index.md
      - Overview and install: repository/README-md.md
      - From TensorFlow: migration.md
      - From Lightning or Trainer: from-lightning.md
  - Tutorials:
      - tutorials/table.md
      - tutorials/fine-tune.md
      - tutorials/own-model.md
  - Topics:
      - Models:
          - canned.md
          - trees.md
          - ensembles.md
          - models.md
          - torch.md
          - jax.md
      - Data:
          - data.md
          - tfrecord.md
      - Training:
          - commands.md
          - yaml.md
          - run-config.md
          - optimizers.md
          - monitors.md
          - loggers.md
          - warm-start.md
          - sweeps.md
      - Resuming and debugging:
          - checkpoints.md
          - debugging.md
      - Scaling:
          - clusters.md
          - fsdp.md
          - object-stores.md
      - Using a trained model:
          - export.md
          - serving.md
          - scikit-learn.md
  - API reference:
      - Overview: api/index.md
      - api/estimator.md
      - api/canned.md
      - api/backends.md
      - api/integrations.md
      - api/data.md
      - api/monitors.md
      - api/optimizers.md
      - api/checkpoints.md
      - api/steps.md
      - api/loggers.md
      - api/errors.md
  - Project:
      - benchmarks.md
      - reference.md
      - architecture.md
      - Changelog: repository/CHANGELOG-md.md
      - Contributing: repository/CONTRIBUTING-md.md

not_in_nav: /repository/
exclude_docs: |
  /site_hooks.py
  __pycache__/
hooks: [docs/site_hooks.py]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, search.highlight]

# Only what a code host renders too, so that the pages read the same there.
markdown_extensions:
  - tables
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search:
      separator: '[\s\-_.,:()\[\]=`/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            members_order: source
            members: false  # A member is public only if its class's entry in docs/api lists it.
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
