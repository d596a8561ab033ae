# The hooks use the versions in .venv: scripts/setup.sh dev && .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - id: lint-imports
        name: import-linter
        entry: .venv/bin/lint-imports --no-logo
        language: system
        files: ^rlmech/
        pass_filenames: false
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, files: ^rlmech/, pass_filenames: false}
