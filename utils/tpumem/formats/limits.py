"""How much tpumem is willing to read. Each limit is far above real use."""

from tpumem.model import GiB, MiB

TRACE_BYTES = 16 * GiB  # of one xplane, of which only the programs are held in memory
PROGRAM_BYTES = 2 * GiB  # of one HloProto; protobuf cannot write a larger one
TEXT_BYTES = 512 * MiB  # of one text dump, JSON file or saved profile
MESSAGE_BYTES = 64 * MiB  # of a log that is searched for an out-of-memory message
UNPACKED_BYTES = 16 * GiB  # of all that one source holds in archives
ARCHIVE_DEPTH = 4  # archives within archives
FILES = 200_000  # in a folder or an archive
