"""What one request may hold. Each limit is far above what coding agents send.

docs/security.md lists them, and a test keeps the two in step.
"""

HEAD_BYTES = 64 << 10
BODY_BYTES = 32 << 20
NESTING = 64
JSON_VALUES = 1_000_000  # a decoded value takes up to 200 bytes, however short its text
MESSAGES = 20_000
TOOLS = 1_024
STOP_STRINGS = 256
STOP_LENGTH = 1_024
CHOICES = 128  # `n` times the number of prompts
TOP_LOGPROBS = 100
SAMPLERS = 20  # that are switched on, repeats included
DRY_BREAKERS = 64
RESPONSE_FIELDS = 256
EMBEDDING_INPUTS = 2_048
EMBEDDING_TOKENS = 300_000  # in all inputs of a request
EMBEDDING_VALUES = 8_000_000  # in a reply that has a vector for each token
TOKENIZE_BYTES = 4 << 20  # the tokenizer needs about 70 bytes for each byte of text
IMAGES = 256
IMAGE_BYTES = 24 << 20  # as much as a body can hold in base64
IMAGE_TOKENS = 16_384
IMAGES_BYTES = 64 << 20  # in all images of a request, times its replies
IMAGES_PIXELS = 2**30  # in all images of a request
FETCH_BYTES = 10 << 20  # of an image from a URL
FETCH_SECONDS = 10  # for one
FETCHES_SECONDS = 30  # for all of a request's

QUEUE = 1_024  # replies running or waiting
QUEUE_TOKENS = 8_000_000  # in their prompts; each takes about 40 bytes
BODIES_BYTES = 128 << 20  # the bodies of all requests that are not yet answered
UNREAD_EVENTS = 16_384  # kept for a client that has stopped reading
HELD_LOGPROBS = 250_000  # kept for such a client, or for a reply that is not streamed
STORED_BYTES = 64 << 20  # responses kept for previous_response_id
