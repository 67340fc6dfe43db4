"""Every threshold of the accelerator's plan. None changes more than rounding.

They follow from an H100's published figures and from `make gpu-compile`, and not from timings.
"""

# What one thread can hold. It has 255 registers.
MOST_NUMBERS, MOST_LOADS, MOST_OPERATIONS = 200, 400, 6000
TURN_OPERATIONS = 1000
"""Steps are written out together up to this size, so that they wait for their loads at once."""
PAIRED_ROWS = 8
"""From this many rows, an array enters a kernel two numbers at a time."""

# When fusing is worth what it takes to compile.
QUICK_OPERANDS = 100
"""A kernel with no more operands than this compiles about as fast as separate steps do."""
SHORT_STUDY, LONG_STUDY = 1000, 20_000
"""The steps from which such a kernel is used, and from which any is."""

# Tiles.
FUSED_LANES = 2**18
"""The threads that the card holds at once."""
IDLE_LANES = 2**14
"""So few threads leave most of it idle, and padding up to them is free."""
BATCHED_ELEMENTS = 2**24
"""Step by step, an array this large takes far longer than its launch."""

# Turns: the steps between two looks at whether to go on. Each checkpoint wastes the end of one.
FUSED_TURN, TURN = 1024, 256
FUSED_WASTE = 16
"""A fused step is so cheap that a turn may span this many checkpoints' worth of them."""
TURN_WORK = 2**33
"""A turn needs no more operations than these to hide the host's look."""
BATCHED_UNROLL = 4
"""Step by step, so many share the launches that keep the loop's counters."""

CHUNK_BYTES = 2**28
"""The most that is drawn ahead."""
RECORD_BYTES = 2**22
"""All of a call's slots are sent to the host, used or not, so they take no more than this."""
