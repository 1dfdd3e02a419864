"""One reader for each label format, and the code that the readers share.

The MATLAB benchmarks (`lsp`, `flic`, `buffy`) return a `Dataset`. Every other reader
returns `Labels`: `discovery` selects the reader, and `label_files` splits its result.
"""
