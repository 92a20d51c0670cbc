"""The HTTP API, its page and the Label Studio backend: a thin shell round Detector."""
