"""One reader for each layout on disk. A reader returns no categories if the directory has another layout."""
