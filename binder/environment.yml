# For mybinder.org and repo2docker. The training runtime has no wheel beyond Python 3.12.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch-cpu=2.13 # PyPI's build would bring gigabytes of CUDA libraries
  - graphviz
  - nodejs>=20 # builds the front end
  - jupyterlab>=4
  - pip
