# Everything that builds, tests and lints mlctl. `./dev` installs it into the user's cache folder.
name: mlctl
channels:
  - conda-forge
dependencies:
  # Libraries
  - pytorch=2.13.0=cpu_mkl*
  - libgrpc=1.83
  - libprotobuf=7.35
  - libabseil=20260526
  - prometheus-cpp=1.3
  - cli11
  - yaml-cpp
  - sqlitecpp
  - nlohmann_json
  - openssl
  - gperftools
  # Build
  - cxx-compiler
  - cmake
  - ninja
  - ccache
  - mold
  # Python
  - python=3.12
  - numpy
  - safetensors
  - torchvision
  - pyyaml
  # Tests and linters
  - gtest
  - pytest
  - pytest-xdist
  - clang-22
  - clang-tools=22
  - ruff
  - mypy
  - buf
