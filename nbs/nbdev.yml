project:
  output-dir: _docs

website:
  title: "ulmfit_dist"
  site-url: "/"
  description: "ULMFiT with fastai on several GPUs or a small one: raw text in, a trained model out"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
