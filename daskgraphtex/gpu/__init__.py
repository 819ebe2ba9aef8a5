"""GPUs: which are visible, the server process that drives each, and the client through which workers call it."""
