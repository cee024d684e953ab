site_name: Groundling
site_description: Connect words to what machines do, from very few sentences.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^(name|explanations|adjustable|scores|restore|check_clash.*|saved_settings)$"]
nav:
  - index.md
  - Using it: [files.md, tables.md, play.md, joins.md, scale.md, speed.md]
  - Commands and rewordings: [follow.md, codes.md, match.md]
  - Demonstrations: [segment.md, demonstrations.md, household.md]
  - Programs: [synthesize.md, domains.md]
  - Messages: [translate.md, structure.md]
  - Priors: [rescore.md]
  - Units of networks: [explain.md, describe.md, networks.md]
  - Policies: [act.md, talar.md, doom.md]
  - Benchmark results:
      - benchmarks/follow.md
      - benchmarks/codes.md
      - benchmarks/match.md
      - benchmarks/segment.md
      - benchmarks/household.md
      - benchmarks/synthesize.md
      - benchmarks/translate.md
      - benchmarks/structure.md
      - benchmarks/rescore.md
      - benchmarks/explain.md
      - benchmarks/describe.md
      - benchmarks/act.md
      - benchmarks/talar.md
      - benchmarks/doom.md
      - benchmarks/joins.md
  - Reference: [api.md, architecture.md, credits.md]
