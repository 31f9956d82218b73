site_name: bioattn
use_directory_urls: false # so that site/index.html can be opened with no server
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
extra_css: [docs/site.css]
hooks: [docs/build.py]
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # some signatures and docstrings are made from the options
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            docstring_section_style: list
            docstring_options: { warnings: false, returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]
markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc:
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode
nav:
  - README.md
  - docs/first-hour.md
  - How to:
      - docs/my-corpus.md
      - docs/speech-model.md
      - docs/extending.md
      - docs/by-hand.md
      - docs/paper.md
      - docs/cluster.md
  - Findings:
      - docs/findings.md
      - docs/cocktail-party.md
      - docs/hearing.md
      - docs/modules.md
      - docs/brain-like.md
      - docs/speed.md
      - figures/README.md
  - Reference:
      - docs/reference.md
      - docs/options.md
      - docs/api.md
      - docs/methods.md
      - docs/displays.md
      - docs/mechanisms.md
      - docs/statistics.md
      - docs/signatures.md
      - docs/data.md
      - docs/split.md
      - docs/models.md
      - docs/nn.md
      - docs/training.md
      - docs/results.md
      - docs/runs.md
      - docs/devices.md
  - The project:
      - CONTRIBUTING.md
      - docs/architecture.md
      - CHANGELOG.md
