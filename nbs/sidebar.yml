website:
  sidebar:
  - id: manual
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - installing.ipynb
      - section: Language models
        contents:
          - language_models.ipynb
          - tutorials/02_many_gpus.ipynb
          - tutorials/03_small_card.ipynb
          - tutorials/04_restarts.ipynb
          - tutorials/01_own_language.ipynb
          - tutorials/05_gpt2.ipynb
      - section: Classifiers
        contents:
          - tutorials/00_first_model.ipynb
          - tutorials/06_few_labels.ipynb
          - evaluating.ipynb
          - serving.ipynb
      - section: Your own work
        contents:
          - your_data.ipynb
          - own_models.ipynb
          - tutorials/07_summarizer.ipynb
      - section: Reference
        contents:
          - reference.ipynb
          - command_line.ipynb
          - error_messages.ipynb
          - terms.ipynb
          - coming_from_fastai.ipynb
          - formats.ipynb
      - section: Background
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
      - section: Corpus
        contents: api/corpus/*.ipynb
      - section: Tokenizers
        contents: api/corpus/tokenizers/*.ipynb
      - section: Loaders
        contents: api/data/*.ipynb
      - section: Processes
        contents: api/distributed/*.ipynb
      - section: Models
        contents: api/models/*.ipynb
      - section: Bundles
        contents: api/bundle/*.ipynb
      - section: Training
        contents: api/train/*.ipynb
      - section: Resuming and the handoff
        contents: api/resume/*.ipynb
      - section: Inside fastai
        contents: api/compat/*.ipynb
      - section: Foundations
        contents: api/base/*.ipynb
      - section: Options
        contents: api/base/options/*.ipynb
      - section: Readers
        contents: api/readers/*.ipynb
      - section: Formats
        contents: api/readers/formats/*.ipynb
      - section: Hugging Face
        contents: api/hf/*.ipynb
      - section: Language models
        contents: api/lm/*.ipynb
      - section: Predicting
        contents: api/predict/*.ipynb
      - section: Exporting
        contents: api/predict/export/*.ipynb
      - section: Reports
        contents: api/report/*.ipynb
      - section: The recipe
        contents: api/recipe/*.ipynb
      - section: Few labels
        contents: api/fewshot/*.ipynb
      - section: Commands
        contents: api/cli/*.ipynb
      - api/fit.ipynb
      - api/launch.ipynb
      - api/sample.ipynb
      - api/moved.ipynb
