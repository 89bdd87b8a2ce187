"""One module or folder for each wire format: request in, events out."""
