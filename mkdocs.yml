site_name: lion-suite
site_dir: build/site
use_directory_urls: false
hooks: [tools/site_hooks.py]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme's fonts come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light}
extra_css: [site.css]
extra_javascript: [site.js]

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"/]+'  # So that `restore` finds `lion_jax.restore`.

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

not_in_nav: /examples/
nav:
  - Home: index.md
  - Guides:
      - guides/drop-in.md
      - guides/choosing.md
      - guides/memory.md
      - guides/muon.md
      - guides/schedule-free.md
      - guides/prodigy.md
      - guides/audit.md
      - guides/porting.md
      - guides/extending.md
      - guides/testing.md
  - limits.md
  - performance.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/rules.md
      - reference/differences.md
      - reference/spec.md
      - reference/formats.md
      - reference/glossary.md
  - changelog.md
  - contributing.md
