site_name: Hierarchy in transformers
site_description: Tools for looking inside transformers and keeping them honest
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            members_order: source
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            filters: ["!^_"]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - Home:
      - index.md
      - conventions.md
      - tables.md
      - gpu.md
      - thesis.md
      - glossary.md
  - memguard:
      - memguard/tutorial.md
      - How to:
          - memguard/gate.md
          - memguard/gate-in-ci.md
          - memguard/file-a-report.md
          - memguard/read-data.md
          - memguard/find-secrets.md
          - memguard/allow-public-text.md
          - memguard/run-stronger-attacks.md
          - memguard/ask-by-name.md
          - memguard/test-with-canaries.md
          - memguard/audit-as-shipped.md
          - memguard/fix-a-leak.md
          - memguard/repair-a-model.md
          - memguard/monitor-training.md
          - memguard/train-with-a-defence.md
          - memguard/scrub-data.md
          - memguard/train-with-differential-privacy.md
          - memguard/finetune-and-compare.md
          - memguard/use-a-training-stack.md
      - Reference:
          - memguard/verdict.md
          - memguard/results.md
          - memguard/formats.md
          - memguard/cli.md
          - memguard/api.md
  - probes:
      - probes/tutorial.md
      - How to:
          - probes/probe-chats.md
          - probes/use-a-probe.md
          - probes/steer.md
          - probes/prepare-data.md
          - probes/choose-features.md
          - probes/probe-words.md
          - probes/add-controls.md
          - probes/probe-syntax.md
          - probes/probe-images.md
          - probes/compare-models.md
          - probes/use-results.md
      - Reference:
          - probes/method.md
          - probes/results.md
          - probes/cli.md
          - probes/api.md
  - simdata:
      - simdata/tutorial.md
      - How to:
          - simdata/systems.md
          - simdata/data.md
          - simdata/custom-system.md
          - simdata/actions.md
      - Reference:
          - simdata/results.md
          - simdata/cli.md
          - simdata/api.md
  - psvit:
      - psvit/tutorial.md
      - How to:
          - psvit/data.md
          - psvit/training.md
          - psvit/evaluation.md
          - psvit/prediction.md
          - psvit/objects.md
          - psvit/fields.md
          - psvit/planning.md
          - psvit/analysis.md
          - psvit/model.md
          - psvit/sharing.md
      - Reference:
          - psvit/results.md
          - psvit/findings.md
          - psvit/cli.md
          - psvit/api.md
  - framecast:
      - framecast/tutorial.md
      - How to:
          - framecast/data.md
          - framecast/train.md
          - framecast/evaluate.md
          - framecast/predict.md
          - framecast/track.md
          - framecast/add-a-task.md
      - Reference:
          - framecast/tasks.md
          - framecast/results.md
          - framecast/cli.md
          - framecast/api.md
  - psvit-kernels:
      - kernels/tutorial.md
      - How to:
          - kernels/operations.md
          - kernels/backends.md
      - Reference:
          - kernels/results.md
          - kernels/api.md
