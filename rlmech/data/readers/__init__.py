"""One reader for each file format. `rlmech.data.files.read_file` selects among them."""
