"""Reading small files, and holding back Ctrl-C."""
