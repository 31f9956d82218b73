# From this folder: conda env create -f environment.yml && conda activate bioattn
name: bioattn
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - -e .[notebooks]
