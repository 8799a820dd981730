"""Users' files and data sets, read into token ids with the supervised ones marked."""
