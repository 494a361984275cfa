"""The most that one request may ask for. Each is far above real use; docs/api.md lists them."""

MAX_BODY_BYTES = 32 << 20
MAX_ARRIVING_BYTES = 256 << 20  # of all the bodies that one process is still receiving
# A new connection has this long to send a request's head, and a body may pause for as long.
REQUEST_SILENCE_SECONDS = 20.0
LEAST_BODY_BYTES_PER_SECOND = 16 << 10
KEEP_ALIVE_SECONDS = 75.0  # longer than the 60 s for which common proxies reuse a connection
# Containers are counted by their opening brackets. Each costs about a hundred bytes once parsed.
MAX_JSON_CONTAINERS = 500_000
MAX_JSON_KEYS = 250_000  # counted as colons
MAX_JSON_QUOTES = 1_000_000
MAX_JSON_VALUES = 5_000_000  # counted as commas
# These two bound free-form values: schemas, tools, grammars and `custom_params`.
MAX_NESTING = 64
MAX_SCHEMA_BYTES = 512 << 10

MAX_TEXT_CHARS = 4 << 20
MAX_DETOKENIZE_IDS = 1 << 20
MAX_NAME_CHARS = 1024  # request ids, cache salts and processor names
MAX_MESSAGES = 8192
MAX_TOOLS = 512

MAX_N = 128
MAX_BATCH_CHOICES = 1024  # prompts times n
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 256
MAX_TOP_LOGPROBS = 128
MAX_SHIFTED_TOKENS = 1 << 17  # new tokens with `tokens_keep`, unless the context is longer
MAX_LISTED_TOKENS = 4096  # in `logit_bias`, `stop_token_ids` or `token_ids_logprob`
# These bound the prompts of one reply. A few bytes can ask for them, and each choice repeats them.
MAX_PROMPT_LOGPROBS = 1 << 22
MAX_PROMPT_HIDDEN_VALUES = 1 << 25
# These bound the output of one reply. They are counted as it comes, since most answers end early.
MAX_OUTPUT_LOGPROBS = 1 << 19  # alternatives, which take 700 bytes each while a body is built
MAX_STREAMED_LOGPROBS = 1 << 22
MAX_OUTPUT_HIDDEN_VALUES = 1 << 25

# A stream is cancelled once this much waits for a client that reads too slowly.
MAX_UNREAD_LOGPROBS = 1 << 17  # alternatives; tokens themselves are merged, and never too many
MAX_UNREAD_BYTES = 8 << 20  # of another engine's events
# A connection is closed once its client has taken none of what waits for this long.
MAX_UNREAD_SECONDS = 120.0

MAX_SESSIONS = 4096
MAX_SESSION_TURNS = 1024  # requests in one session
MAX_SESSION_TOKENS = 32 << 20  # in all sessions together
SESSION_IDLE_SECONDS = 1800.0

MAX_GRPC_BYTES = 8 << 20
MAX_GRPC_ENTRIES = 65_536  # fields and list items, at any depth
MAX_DAISI_SESSIONS = 4096
MAX_DAISI_INFERENCES = 4096
DAISI_IDLE_SECONDS = 1800.0

# These two are for a whole body, however many prompts it has.
MAX_IMAGES = 128
MAX_TILES = 256
MAX_OPEN_TILES = 2048  # of all requests; past it, new images get 429
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 64 << 20
MAX_IMAGE_EDGE = 65_535
MAX_IMAGE_REDIRECTS = 3
IMAGE_FETCH_SECONDS = 10.0
MAX_MULTI_IDS = 1 << 21  # in all the streams of `input_multi_ids`
