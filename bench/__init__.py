"""ivfq's targets, each measured beside its peers in one run. Run `python -m bench --help` in a checkout."""
