# The hooks run the tools in the project's environment, so their versions are the ones that CI uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: lint-imports
        name: import contracts
        entry: lint-imports --no-logo
        language: system
        files: ^(bioattn/|pyproject\.toml$)
        pass_filenames: false
