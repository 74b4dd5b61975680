site_name: nestlap
site_description: Mixed models with grouped, temporal and spatial effects, by nested Laplace approximation
use_directory_urls: false # so that the site opens from disk
exclude_docs: |
  theme/*.py
  __pycache__/
hooks: [docs/theme/hooks.py]
extra_css: [theme/style.css]

theme:
  name: material
  font: false # web fonts would need a network
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - attr_list
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - A trend that confounds a slope: tutorials/trend.md
      - Repeated binary visits: tutorials/visits.md
      - A disease map over time: tutorials/disease_map.md
      - Point counts: tutorials/point_counts.md
      - Coming from R: from-r.md
  - Models:
      - formula.md
      - inputs.md
      - families.md
      - priors.md
      - grouped.md
      - time.md
      - areal.md
      - gp.md
      - coarse-to-fine.md
  - Results:
      - prediction.md
      - checking.md
      - plots.md
      - saving.md
      - Many fits: many-fits.md
  - About:
      - method.md
      - accuracy.md
      - speed.md
      - limits.md
      - api.md
      - contributing.md
      - changelog.md
