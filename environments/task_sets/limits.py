MEBIBYTE = 2**20
# All the files of one import, together.
MAX_FILES_MIB = 256
MAX_FILES = 100
# What a compressed file may unpack to, and what the tasks may come to.
MAX_UNPACKED_MIB = 512
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1000
MAX_CELLS = 50_000_000
MAX_TASK_CHARACTERS = 2_000_000
PREVIEW_ROWS = 5000
