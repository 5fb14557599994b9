"""How large and how deep a user's files may be. Each limit is far above real use; docs/limits.md lists them."""

# Files that are read whole, in bytes.
SETTINGS_BYTES = 64 << 20
TOKENIZER_BYTES = 1 << 30
DATASET_INDEX_BYTES = 4 << 30
SAFETENSORS_HEADER_BYTES = 100_000_000
TFRECORD_BYTES = 1 << 30
TEMPLATE_BYTES = 1 << 20

JSON_DEPTH = 64
SETTING_CHARACTERS = 4096

LAYERS = 4096
WIDTH = 1 << 20
EXPERTS = 4096
NGRAM = 16
PARAMETERS = 1 << 46
CONTEXT = 1 << 24
VOCABULARY = 1 << 24
BATCH_TOKENS = 1 << 30
SAMPLES_AT_ONCE = 1 << 20
DEVICES = 1 << 20
TENSOR_RANK = 16

MESSAGES = 2048
# For rendering one conversation.
TEMPLATE_SECONDS = 3
TEMPLATE_MEMORY_BYTES = 1 << 30

FOLDER_DEPTH = 100
ARCHIVE_DEPTH = 8
TAR_HEADER_BYTES = 1 << 20
ROW_CHARACTERS = 1 << 25
JSON_LINE_CHARACTERS = 1 << 30
# Any packed file may unpack to so many bytes and files, and a large one to so many for each byte of its own.
UNPACKED_BYTES, UNPACKED_BYTES_PER_BYTE = 256 << 20, 500
UNPACKED_FILES, UNPACKED_FILES_PER_BYTE = 100_000, 1
