site_name: posthocdir
site_description: Single-pass Dirichlet uncertainty for a trained PyTorch classifier
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
markdown_extensions: [tables]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - Getting started: index.md
  - Wrap a model:
      - Models and data: models-and-data.md
      - Pixels: pixels.md
      - Tokens and entities: tokens.md
      - Several labels: multilabel.md
      - scikit-learn: scikit-learn.md
  - Find errors and OOD inputs:
      - Risk, score and uncertainties: uncertainties.md
      - Rows to look at: rows.md
      - Reports: reports.md
  - Give guarantees: decisions.md
  - Ship: deployment.md
  - Monitor and update:
      - Monitoring: monitoring.md
      - Updating: updating.md
  - Beyond the defaults:
      - Choosing a teacher and student: choosing.md
      - Teachers: teachers.md
      - Your own teacher or student: extending.md
      - Other methods: methods.md
      - Scaling out: scaling.md
  - Evidence:
      - The method: method.md
      - Results: results.md
      - What each part earns: results/parts.md
      - Pixels, tokens and several labels: results/tasks.md
      - After release: results/after-release.md
      - "Wang and Ji: detection": results/wang-ji.md
      - "Wang and Ji: shifts": results/shifts.md
      - Mai et al.: results/mai.md
      - Performance: performance.md
      - Running the benchmarks: benchmarks.md
      - The benchmarks' data: results/data.md
  - Reference:
      - API: api.md
      - File format: file-format.md
      - Map of the code: contributing.md
