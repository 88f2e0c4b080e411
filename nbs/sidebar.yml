website:
  sidebar:
  - id: manual
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
        contents:
          - tutorials/00_first_model.ipynb
          - tutorials/06_few_labels.ipynb
          - tutorials/01_own_language.ipynb
          - tutorials/07_summarizer.ipynb
      - section: How to
        contents:
          - your_data.ipynb
          - language_models.ipynb
          - evaluating.ipynb
          - serving.ipynb
          - tutorials/02_many_gpus.ipynb
          - tutorials/03_small_card.ipynb
          - tutorials/04_restarts.ipynb
          - tutorials/05_gpt2.ipynb
          - own_models.ipynb
      - section: Reference
        contents:
          - reference.ipynb
          - command_line.ipynb
          - error_messages.ipynb
          - coming_from_fastai.ipynb
          - formats.ipynb
      - section: How it works
        contents:
          - how_it_works.ipynb
          - benchmarks.ipynb
  - id: source
    title: For contributors
    style: floating
    collapse-level: 1
    contents:
      - api/all.ipynb
      - api/learner.ipynb
      - api/encoder.ipynb
      - api/options/groups.ipynb
      - api/launch.ipynb
      - section: Commands
        contents: api/cli/*.ipynb
      - section: The recipe
        contents: api/recipe/*.ipynb
      - section: Language models
        contents: api/lm/*.ipynb
      - section: Reports
        contents: api/report/*.ipynb
      - section: Inside fastai
        contents: api/compat/*.ipynb
      - section: Resuming
        contents: api/resume/*.ipynb
      - section: Training
        contents: api/train/*.ipynb
      - section: Predicting
        contents: api/predict/*.ipynb
      - section: Exporting
        contents: api/predict/export/*.ipynb
      - section: Bundles
        contents: api/bundle/*.ipynb
      - section: Models
        contents: api/models/*.ipynb
      - section: Processes
        contents: api/distributed/*.ipynb
      - section: Data
        contents: api/data/*.ipynb
      - section: Corpus
        contents: api/corpus/*.ipynb
      - section: Formats
        contents: api/corpus/formats/*.ipynb
      - section: Tokenizers
        contents: api/corpus/tokenizers/*.ipynb
      - section: Foundations
        contents: [api/options/fields.ipynb, api/tensors.ipynb, api/sample.ipynb, api/devices.ipynb, api/storage.ipynb, api/locks.ipynb, api/environment.ipynb, api/errors.ipynb, api/moved.ipynb, api/progress.ipynb]
