name: Fit thread pools
description: Sizes the thread pools of every later step of this job to the CPUs that are free.
inputs:
  package:
    description: >-
      What pip installs: the path or URL of a wheel. By default it builds this checkout, which needs Rust
      and takes some minutes.
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      env:
        PACKAGE: ${{ inputs.package }}
      run: '"$GITHUB_ACTION_PATH/packaging/github/fit-job" "${PACKAGE:-$GITHUB_ACTION_PATH}"'
