"""What one request may cost, and how many may wait. docs/serve.md states these."""

MAX_BYTES = 50_000_000  # of a request's body, or of an image from Label Studio
MAX_PIXELS = 70_000_000  # a little more than a 64-megapixel phone's
MAX_TILES = 500  # of one image
MAX_REQUESTS = 64  # that are being received, waiting or running
MAX_SILENCE = 30.0  # seconds without a byte of an upload or a download
