"""The command line. Anything that imports torch is imported late, to keep --help quick."""
