"""One short file for each result. Each defines `EXPERIMENT`, and uses only attnlab's public names."""
