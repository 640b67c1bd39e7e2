# `make docs` builds this site. It reads from a folder, with no server and no network.
site_name: recmodels
site_dir: build/site
use_directory_urls: false

theme:
  name: mkdocs
  highlightjs: false  # the theme would fetch it from the network

exclude_docs: |
  *.py
  __pycache__/

# `--strict` turns each warning into an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/site_links.py

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true  # inline colours need no style sheet
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            extensions: [docs/site_examples.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md  # README.md, which docs/site_links.py adds
  - Guides:
      - ideas.md
      - production.md
      - shop.md
      - python.md
      - extending.md
      - gpu.md
      - faq.md
  - Models:
      - svdpp.md
      - hybrid.md
      - sasrec.md
      - rbm.md
      - dynamic-groups.md
      - kmeans-svdpp.md
      - wolf-pack-fcm.md
      - papers.md
  - Reference:
      - commands.md
      - serving.md
      - input.md
      - events.md
      - settings.md
      - saved-models.md
      - reference.md
  - Measurements:
      - results.md
      - performance.md
      - studies.md
  - development.md
