# Copy to .github/workflows/tfmcert.yml, with gate.toml and baseline.json at the top of the repository.
name: Label processing

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/openml
            ~/.cache/tabpfn
          key: tfmcert-${{ hashFiles('gate.toml') }}
      # Your own requirements, which name the model package, openml, and tfmcert by its git URL.
      - run: pip install -r requirements.txt
      - run: tfmcert run gate.toml --out tfmcert-run
        env:
          TABPFN_TOKEN: ${{ secrets.TABPFN_TOKEN }}
      # Also after a failed run, so that the summary names the settings that could not be measured.
      - if: always()
        run: tfmcert gate tfmcert-run --baseline baseline.json --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        run: tfmcert report tfmcert-run --baseline baseline.json
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: tfmcert-run
          path: tfmcert-run
