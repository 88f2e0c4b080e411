website:
  sidebar:
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - coming_from_fastai.ipynb
      - how_it_works.ipynb
      - command_line.ipynb
      - formats.ipynb
      - benchmarks.ipynb
      - section: API
        contents:
          - api/all.ipynb
          - api/learner.ipynb
          - api/recipe.ipynb
          - section: Corpus
            contents: api/corpus/*.ipynb
          - section: Data
            contents: api/data/*.ipynb
          - section: Training
            contents: api/train/*.ipynb
          - section: Bundles
            contents: api/bundle/*.ipynb
          - section: Commands
            contents: [api/cli.ipynb, api/flags.ipynb, api/stages.ipynb, api/schedule.ipynb, api/launch.ipynb, api/doctor.ipynb, api/review.ipynb, api/report.ipynb, api/demo.ipynb, api/sample.ipynb]
          - section: Foundations
            contents: [api/storage.ipynb, api/errors.ipynb]
