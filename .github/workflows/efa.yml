# docs/reference/efa-acceptance.md says how to set up the runner and the variables. Pull requests never start
# this, since it runs the checkout's code on the cluster.
name: EFA acceptance

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# Two runs at once would halve each other's bandwidth.
concurrency:
  group: efa

jobs:
  accept:
    # A repository with no cluster would queue this for ever.
    if: ${{ vars.EFA_HOSTS != '' }}
    runs-on: [self-hosted, linux, efa]
    timeout-minutes: 120
    env:
      HOSTS: ${{ vars.EFA_HOSTS }}
      TESTS: ${{ vars.EFA_NCCL_TESTS }}
      SHARED: ${{ vars.EFA_SHARED_DIR }}
      BASELINE: ${{ vars.EFA_BASELINE }}
      OPTIONS: ${{ vars.EFA_OPTIONS }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install where every host can load it
        run: |
          prefix=$(mktemp -d "${SHARED:?set the repository variable EFA_SHARED_DIR}/weft.XXXXXX")
          echo "INSTALLED=$prefix" >>"$GITHUB_ENV"
          make install PREFIX="$prefix"

      - name: Run the acceptance test
        shell: bash
        run: |
          read -ra options <<<"$OPTIONS"
          "$INSTALLED/bin/weft" accept --hosts "$HOSTS" --logs "$RUNNER_TEMP/efa-logs" \
            --nccl-tests "${TESTS:?set the repository variable EFA_NCCL_TESTS}" \
            ${BASELINE:+--baseline "$BASELINE"} "${options[@]}" | tee -a "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: efa-logs
          path: ${{ runner.temp }}/efa-logs

      - name: Remove the installation
        if: ${{ always() && env.INSTALLED != '' }}
        run: rm -rf -- "$INSTALLED"
