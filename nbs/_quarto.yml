project:
  type: website

from: markdown-smart  # Or else --flag becomes a dash
filters: [links.lua, plain_blocks.lua]

format:
  html:
    theme: cosmo
    css: site.css
    include-after-body: search_words.html
    toc: true
    code-overflow: wrap
    grid:
      body-width: 950px
    html-math-method: plain

website:
  navbar:
    background: primary
    search: true
    left:
      - {text: Python, href: reference.ipynb}
      - {text: Commands, href: command_line.ipynb}
      - {text: Errors, href: error_messages.ipynb}

metadata-files: [nbdev.yml, sidebar.yml]
